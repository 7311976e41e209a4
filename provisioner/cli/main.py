"""The command `csi-provisioner`: the sidecar, or a subcommand."""

import os
import sys
import traceback
from importlib import import_module
from types import ModuleType

from provisioner.errors import UsageError

SUBCOMMANDS = {
    "doctor": "Check a driver's Deployment for a swap, and audit the cluster's storage.",
    "compare": "Compare a driver's PVs with those that this sidecar would have written.",
    "explain": "Say why claims, PVs and pods are stuck.",
    "plan": "Say where manifests' pods and volumes would go, before they are applied.",
    "volumes": "List the PVs, and which of them nobody uses.",
    "move": "Move claims to another zone or class, with their data.",
    "rebind": "Give a claim the disk of a Released or Available PV.",
    "webhook": "Serve the admission webhook that gives hand-made PVs their topology.",
    "upgrade-volumes": "Give existing PVs the node affinity that new ones get.",
    "label-nodes": "Label nodes with their physical host and rack.",
    "demo": "Run a three-zone cluster on this machine and watch claims get their volumes.",
    "completion": "Print the script that completes commands and flags in your shell.",
}
_TRACEBACK_VARIABLE = "CSI_PROVISIONER_TRACEBACK"


def main(argv: list[str] | None = None, *, as_plugin: bool = False) -> int:
    """Runs a command line, which is the process's own unless one is given, and returns the exit status.

    Python ends with status 1 after an exception, which here is a verdict on the cluster. So every failure ends with 2,
    and the rest of the program is imported only in here, where running out of memory is caught.
    """
    try:
        return _run(sys.argv[1:] if argv is None else argv, as_plugin)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        import_module("provisioner.cli.output").discard_output()
        return 141
    except UsageError as error:
        complaint = str(error)
    except MemoryError:
        complaint = "There is not enough memory to finish. Give the command more memory, or less input."
    except Exception as error:
        if os.environ.get(_TRACEBACK_VARIABLE):
            traceback.print_exc()
        complaint = (
            f"The command could not finish, because of an unexpected {type(error).__name__}: {str(error)[:300]!r}. "
            f"To see where it arose, set {_TRACEBACK_VARIABLE}=1."
        )
    print(f"csi-provisioner: {complaint}", file=sys.stderr)
    return 2


def kubectl_plugin() -> int:
    """`kubectl csi-provisioner`. It has the subcommands only, so that a slip cannot start a sidecar on a laptop."""
    return main(as_plugin=True)


def module_of(command: str) -> ModuleType:
    """Each has `build_parser()` and `main(argv)`, and is imported only when needed, so that the sidecar stays small."""
    return import_module(f"provisioner.cli.commands.{command.replace('-', '_')}")


def _run(argv: list[str], as_plugin: bool) -> int:
    if "_ARGCOMPLETE" in os.environ:
        module_of("completion").complete()
    position = _command_position(argv)
    if position is not None:
        return int(module_of(argv[position].strip()).main(argv[:position] + argv[position + 1 :]))
    if as_plugin and "--version" not in argv:
        print(_overview("kubectl csi-provisioner"))
        return 0 if not argv or _asks_for_help(argv) else 2
    if _asks_for_help(argv):
        print(_overview("csi-provisioner"), "Without a command it runs as the sidecar of a CSI driver.", sep="\n\n")
        print("", _sidecar_flags().build_parser().format_help(), sep="\n", end="")
        return 0
    first = argv[0].strip() if argv else ""
    if first and not first.startswith("-"):
        raise UsageError(f"Unknown command {first[:200]!r}. The commands are {', '.join(SUBCOMMANDS)}.")
    return int(import_module("provisioner.cli.sidecar.start").main(argv))


def _command_position(argv: list[str]) -> int | None:
    """As with kubectl, flags may stand before the command."""
    flags = _sidecar_flags()
    # The word after one of these is its value, even if a command has the same name.
    flags_with_values = {
        *("n", "namespace", "context", "as", "f", "filename", "o", "output"),
        *(flag.name.replace("_", "-") for flag in (*flags.FLAGS, *flags.IDLE_FLAGS) if not flag.is_switch),
    }
    previous = ""
    for position, word in enumerate(argv):
        is_value = previous.startswith("-") and previous.lstrip("-").replace("_", "-") in flags_with_values
        if word.strip() in SUBCOMMANDS and not is_value:
            return position
        previous = word
    return None


def _sidecar_flags() -> ModuleType:
    return import_module("provisioner.cli.sidecar.flags")


def _asks_for_help(argv: list[str]) -> bool:
    return argv[:1] == ["help"] or not {"-h", "-help", "--help"}.isdisjoint(argv)


def _overview(program: str) -> str:
    commands = [f"  {name:<17}{purpose}" for name, purpose in SUBCOMMANDS.items()]
    return "\n".join([f"usage: {program} COMMAND [--help]", "", *commands])
