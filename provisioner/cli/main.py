"""The command `csi-provisioner`: the sidecar, or a subcommand."""

import os
import sys
from importlib import import_module
from types import ModuleType

from provisioner.cli.output import discard_output
from provisioner.cli.sidecar import flags
from provisioner.errors import UsageError

SUBCOMMANDS = {
    "doctor": "Check a driver's Deployment for a swap, and audit the cluster's storage.",
    "compare": "Compare a driver's PVs with those that this sidecar would have written.",
    "explain": "Say why claims, PVs and pods are stuck.",
    "plan": "Say where manifests' pods and volumes would go, before they are applied.",
    "webhook": "Serve the admission webhook that gives hand-made PVs their topology.",
    "upgrade-volumes": "Give existing PVs the node affinity that new ones get.",
    "label-nodes": "Label nodes with their physical host and rack.",
    "demo": "Run a three-zone cluster on this machine and watch claims get their volumes.",
    "completion": "Print the script that completes commands and flags in your shell.",
}
# The word after one of these is its value, even if a command has the same name.
_FLAGS_WITH_VALUES = {
    *("n", "namespace", "context", "as", "f", "filename", "o", "output"),
    *(flag.name.replace("_", "-") for flag in (*flags.FLAGS, *flags.IDLE_FLAGS) if not flag.is_switch),
}


def main(argv: list[str] | None = None) -> int:
    """Runs a command line, which is the process's own unless one is given, and returns the exit status."""
    try:
        return _run(sys.argv[1:] if argv is None else argv)
    except UsageError as error:
        print(f"csi-provisioner: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        discard_output()
        return 141


def kubectl_plugin() -> int:
    """`kubectl csi-provisioner`. It has the subcommands only, so that a slip cannot start a sidecar on a laptop."""
    argv = sys.argv[1:]
    if _command_position(argv) is None and "--version" not in argv:
        print(_overview("kubectl csi-provisioner"))
        return 0 if not argv or _asks_for_help(argv) else 2
    return main(argv)


def module_of(command: str) -> ModuleType:
    """Each has `build_parser()` and `main(argv)`, and is imported only when needed, so that the sidecar stays small."""
    return import_module(f"provisioner.cli.commands.{command.replace('-', '_')}")


def _run(argv: list[str]) -> int:
    if "_ARGCOMPLETE" in os.environ:
        module_of("completion").complete()
    position = _command_position(argv)
    if position is not None:
        return int(module_of(argv[position].strip()).main(argv[:position] + argv[position + 1 :]))
    if _asks_for_help(argv):
        print(_overview("csi-provisioner"), "Without a command it runs as the sidecar of a CSI driver.", sep="\n\n")
        print("", flags.build_parser().format_help(), sep="\n", end="")
        return 0
    first = argv[0].strip() if argv else ""
    if first and not first.startswith("-"):
        raise UsageError(f"Unknown command {first[:200]!r}. The commands are {', '.join(SUBCOMMANDS)}.")
    return int(import_module("provisioner.cli.sidecar.start").main(argv))


def _command_position(argv: list[str]) -> int | None:
    """As with kubectl, flags may stand before the command."""
    previous = ""
    for position, word in enumerate(argv):
        is_value = previous.startswith("-") and previous.lstrip("-").replace("_", "-") in _FLAGS_WITH_VALUES
        if word.strip() in SUBCOMMANDS and not is_value:
            return position
        previous = word
    return None


def _asks_for_help(argv: list[str]) -> bool:
    return argv[:1] == ["help"] or not {"-h", "-help", "--help"}.isdisjoint(argv)


def _overview(program: str) -> str:
    commands = [f"  {name:<17}{purpose}" for name, purpose in SUBCOMMANDS.items()]
    return "\n".join([f"usage: {program} COMMAND [--help]", "", *commands])
