"""What the read-only commands share: their flags, the reading of a cluster's state, and the printing of an answer."""

import argparse
import asyncio
import gc
import io
import os
import shlex
import sys
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol, TypeVar

import msgspec
from rich.console import Console

from provisioner.cli.output import discard_output, print_document
from provisioner.cli.parser import Parser
from provisioner.cli.sidecar import flags
from provisioner.diagnose.scheduler.cluster import Cluster
from provisioner.diagnose.state.cluster_state import ClusterState
from provisioner.diagnose.state.contents import Contents
from provisioner.diagnose.state.files import ARCHIVE_SUFFIXES, SUFFIXES
from provisioner.diagnose.state.kinds import KINDS, WORKLOADS, Wanted
from provisioner.diagnose.state.sidecars import InstalledSidecar, find_sidecars
from provisioner.diagnose.terminal import Terminal
from provisioner.diagnose.wording import counted
from provisioner.errors import UsageError
from provisioner.sidecar.settings import Settings


class _Answer(Protocol):
    ok: bool


R = TypeVar("R", bound=_Answer)

# These say where a process connects to, or what it prints. The commands have flags of their own for that.
_NOT_FOR_COMMANDS = {"kubeconfig", "master", "csi-address", "version"}
FOR_PLACEMENT = (
    *("Node", "CSINode", "Namespace", "Pod", "PersistentVolumeClaim", "PersistentVolume", "StorageClass"),
    *("CSIDriver", "CSIStorageCapacity", "VolumeAttributesClass", "VolumeSnapshot", "VolumeSnapshotContent"),
    *("VolumeAttachment", "ReferenceGrant"),
)
FOR_SIDECARS = (*WORKLOADS, "Lease")


def parser_for(command: str, operands: str, description: str) -> Parser:
    """Among the parsed arguments, `sidecar` holds the sidecar's flags as they were given, ready for `flags.parse`."""
    parser = Parser(
        command,
        usage=f"%(prog)s {operands} [FLAGS]",
        description=description,
        epilog="Exit status: 0 if all is well, 1 if a problem was found, 2 if the command could not run.",
        allow_abbrev=False,
    )
    add_input_flags(parser)
    parser.add_argument(
        "-o", "--output", choices=("text", "wide", "json", "yaml"), default="text", help="wide shortens no list."
    )
    parser.collect_sidecar_flags([flag for flag in flags.FLAGS if flag.name not in _NOT_FOR_COMMANDS], into="sidecar")
    return parser


def add_input_flags(parser: Parser) -> None:
    """The flags that `read_state` reads."""
    parser.add_argument(
        "-f",
        "--filename",
        action="append",
        default=[],
        metavar="FILE",
        help="A YAML or JSON file, folder or archive, or - for standard input. Can be repeated. With --kubeconfig or "
        "--context, the files are laid over that cluster.",
    )
    parser.add_cluster_flags()
    parser.add_argument("-n", "--namespace", metavar="NAME", help="The namespace, if not the context's or `default`.")


def parse(parser: Parser, argv: Sequence[str]) -> argparse.Namespace:
    args = parser.parse(argv)
    flags.parse(args.sidecar)  # A mistake in these is reported before the cluster is read.
    if args.filename and "object" in args:
        # For -f *.yaml, the shell puts all files but the first among the operands.
        files = [
            word for word in args.object if word.lower().endswith(SUFFIXES + ARCHIVE_SUFFIXES) and os.path.isfile(word)
        ]
        args.filename, args.object = args.filename + files, [word for word in args.object if word not in files]
    return args


def object_named(words: Sequence[str], spellings: Mapping[str, tuple[str, ...]], usage: str) -> tuple[str, str]:
    """The kind and name in `KIND/NAME` or `KIND NAME`, with kubectl's plurals, short names and API groups."""
    given, _, name = "/".join(words).partition("/")
    short = given.lower().partition(".")[0]
    kind = next((k for k, more in spellings.items() if {short, short.removesuffix("s")} & {k.lower(), *more}), None)
    if kind is None or not name or "/" in name:
        raise UsageError(f"Cannot make out the object {' '.join(words)[:300]!r}. {usage}")
    return kind, name


def read_state(args: argparse.Namespace, wanted: Iterable[Wanted]) -> ClusterState:
    """Files stand alone unless a flag names a cluster."""
    contents = read_files(args)
    return state_from(args, wanted, contents, live=bool(args.kubeconfig or args.context or not contents))


def read_files(args: argparse.Namespace, compared: Collection[str] = ()) -> Contents | None:
    # Millions of objects are made, and none is garbage before the command ends. Collecting would take an
    # eighth of the CPU time of `explain -A` among 2,500 nodes.
    gc.disable()
    if not args.filename:
        return None
    with progress("Reading the files"):
        return Contents(args.filename, compared)


def state_from(
    args: argparse.Namespace, wanted: Iterable[Wanted], contents: Contents | None, *, live: bool
) -> ClusterState:
    state = ClusterState(time.time(), args.namespace or "default")
    if live:
        # The HTTP client is slow to import, and files do not need it.
        from provisioner.cli.cluster import config_from
        from provisioner.diagnose.state.live import read_cluster

        cluster = config_from(args)
        state.namespace = args.namespace or cluster.namespace or "default"
        with progress("Reading the cluster") as advance:
            asyncio.run(read_cluster(cluster, state, wanted, advance))
    if contents:
        contents.lay_over(state)
    return state


@contextmanager
def progress(activity: str) -> Iterator[Callable[[int], None]]:
    """A line on standard error that counts objects, and goes away afterwards. Only a terminal gets it."""
    if not sys.stderr.isatty():
        yield lambda count: None
        return
    total = 0
    with Console(stderr=True).status(activity) as status:

        def advance(count: int) -> None:
            nonlocal total
            total += count
            status.update(f"{activity}: {counted(total, 'object')}")

        yield advance


def find(state: ClusterState, args: argparse.Namespace, kind: str, name: str, namespace: str = "") -> Any:
    """Unless a namespace is named, an object in the files is found in any, if only one has that name."""
    table = state.tables[kind]
    is_namespaced = KINDS[kind].namespaced
    wanted_in = namespace or state.namespace
    if found := table.get((wanted_in, name) if is_namespaced else name):
        return found
    elsewhere = sorted(space for space, other in table if other == name) if is_namespaced else []
    if len(elsewhere) == 1 and not (namespace or args.namespace) and (kind, (elsewhere[0], name)) in state.from_files:
        return table[elsewhere[0], name]
    has_workload_manifest = any(not one.metadata.uid for other in WORKLOADS for one in state.tables[other].values())
    if elsewhere:
        hint = f"There is one in namespace {elsewhere[0]}: give -n {shlex.quote(elsewhere[0])}."
    elif not state.knows(kind) and not has_workload_manifest:
        state.note_lack(kind, "it may well exist")
        hint = " ".join(state.notes)
    else:
        hint = "Check its name and -n." if is_namespaced else "Check its name."
        if kind not in WORKLOADS and has_workload_manifest:
            hint += " For what a workload has yet to make, use `csi-provisioner plan`."
    where = f" in namespace {wanted_in}" if is_namespaced else ""
    raise UsageError(f"The {kind} {name[:300]!r}{where} {state.absent(kind)}. {hint}")


def cluster_of(state: ClusterState, settings: Settings, sidecars: Sequence[InstalledSidecar] = ()) -> Cluster:
    """`settings` hold for each driver that has none of the `sidecars`."""
    if not state.live and not state.csi_nodes and (state.classes or state.volumes):
        state.note("The files hold no CSINode, so nodes without the driver are not found.")
    return Cluster(state, settings, sidecars)


def cluster_with_sidecars(state: ClusterState, args: argparse.Namespace) -> Cluster:
    """Each driver is judged with the flags in its sidecar's workload, and then those of the command line."""
    sidecars = find_sidecars(state, flags.parse, args.sidecar)
    return cluster_of(state, flags.parse(args.sidecar), sidecars)


def _fields_of(report: Any) -> dict[str, Any]:
    return {field.encode_name: getattr(report, field.name) for field in msgspec.structs.fields(report)}


def answer(
    args: argparse.Namespace, report: R, notes: list[str], show: Callable[[Terminal, R, list[str]], None]
) -> int:
    """Prints the report and returns the exit status, which does not depend on whether the reader stays to the end."""
    try:
        if args.output in ("json", "yaml"):
            print_document(_fields_of(report) | {"notes": notes}, args.output)
        else:
            if isinstance(sys.stdout, io.TextIOWrapper):
                sys.stdout.reconfigure(errors="backslashreplace")
            show(Terminal(wide=args.output == "wide"), report, notes)
        sys.stdout.flush()
    except BrokenPipeError:
        discard_output()
    return 0 if report.ok else 1
