"""The command `csi-provisioner`: the sidecar, or a subcommand."""

import os
import sys
from importlib import import_module

from provisioner.errors import UsageError

SUBCOMMANDS = {
    "demo": "Run a three-zone cluster on this machine and watch claims get their volumes.",
    "explain": "Say where a claim or pod stands, and why it is stuck.",
    "plan": "Say where manifests' pods and volumes would go, before they are applied.",
    "doctor": "Check a driver's Deployment for a swap, and audit the cluster's topology.",
    "webhook": "Serve the admission webhook that gives hand-made PVs their topology.",
    "upgrade-volumes": "Give node affinity to old PVs that have only zone labels.",
    "label-nodes": "Label nodes with their physical host and rack.",
}


def _help() -> str:
    from provisioner.cli.flags import FLAGS

    lines = ["Usage: csi-provisioner [FLAGS]              run as the sidecar of a CSI driver"]
    lines += ["       csi-provisioner COMMAND [--help]", "", "Commands:"]
    lines += [f"  {name:<17}{purpose}" for name, purpose in SUBCOMMANDS.items()]
    lines += ["", "Flags of the sidecar, with their defaults:"]
    lines += [f"  --{flag.name}={flag.default}\n        {flag.help}" for flag in FLAGS]
    return "\n".join(lines)


def _run(argv: list[str]) -> int:
    first = argv[0].strip() if argv else ""
    if first in SUBCOMMANDS:
        # Each is imported only when it runs: the sidecar must stay small and quick to start.
        status: int = import_module(f"provisioner.cli.{first.replace('-', '_')}").main(argv[1:])
        return status
    if first == "help" or {"-h", "-help", "--help"} & set(argv):
        print(_help())
        return 0
    if first and not first.startswith("-"):
        raise UsageError(f"Unknown command {first[:200]!r}. The commands are {', '.join(SUBCOMMANDS)}.")
    from provisioner.cli.sidecar import main as sidecar

    return sidecar(argv)


def main(argv: list[str] | None = None) -> int:
    try:
        return _run(sys.argv[1:] if argv is None else argv)
    except UsageError as error:
        print(f"csi-provisioner: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
