"""`csi-provisioner upgrade-volumes`: gives existing PVs the node affinity that new ones get."""

import argparse
from contextlib import closing
from pathlib import Path

from provisioner.cli import repairing
from provisioner.cli.cluster import config_from
from provisioner.cli.output import print_document
from provisioner.cli.parser import Flag, Parser
from provisioner.cli.topology_flags import add_topology_flags, policy_from
from provisioner.cli.values import integer, label_selector
from provisioner.errors import UsageError
from provisioner.kube.client import Client
from provisioner.kube.config import Config
from provisioner.repair.replace.lock import exclusive_client
from provisioner.repair.replace.replacer import Replacer
from provisioner.repair.replace.waiting import Patience
from provisioner.repair.selection import ClaimSelection, select_claims
from provisioner.repair.upgrade.command import Selection, UpgradeVolumes
from provisioner.repair.upgrade.render import ProgressDisplay, print_report
from provisioner.repair.upgrade.results import Status, UpgradeReport

_SELECTOR = Flag("selector", label_selector, "", "Look only at the PVs whose labels match, as with kubectl.")
_LIMIT = Flag("limit", integer(1), "", "Change at most this many PVs.")


def build_parser() -> Parser:
    parser = Parser(
        "upgrade-volumes",
        usage="%(prog)s [pvc/NAME | sts/NAME | pv/NAME]... [FLAGS]",
        description="Gives node affinity to PVs that have only zone and region labels. With --vendor-keys or --guard, "
        "it converts PVs that have affinity instead. It never touches a disk, and without --apply it only shows its "
        "plan.",
        epilog="Exit status: 0, also with PVs that were skipped or in use; 1 if a PV could not be written, or is left "
        "half converted; 2 if the command could not run.",
    )
    add = parser.add_argument
    add("objects", nargs="*", metavar="OBJECT", help="Look only at these claims, StatefulSets or PVs.")
    repairing.add_scope_flags(parser, "Look only at the PVs of this namespace's claims.")
    action = parser.add_mutually_exclusive_group().add_argument
    action("--apply", action="store_true", help="Carry the plan out.")
    action("--replacement", metavar="PV", help="Only print the manifest with which to re-create this PV by hand.")
    add("--vendor-keys", action="store_true", help="Convert the PVs whose affinity names a driver's own key.")
    add("--guard", action="store_true", help="Convert the translated PVs that admit nodes without the driver.")
    add("--backup-dir", type=Path, metavar="DIR", help="Save each converted PV there, as it was and as it becomes.")
    add("--wait", action="store_true", help="Also convert each PV in use, when its pod restarts.")
    add("-l", "--selector", type=_SELECTOR.read, default=(), metavar="SELECTOR", help=_SELECTOR.help)
    add("--limit", type=_LIMIT.read, metavar="NUMBER", help=_LIMIT.help)
    add("-o", "--output", choices=("text", "wide", "json", "yaml"), default="text", help="wide lists every PV.")
    add_topology_flags(parser)
    parser.add_example("Show which PVs would get node affinity.", "")
    parser.add_example(
        "Convert a StatefulSet's PVs as its pods restart.", "sts/db -n shop --vendor-keys --wait --apply"
    )
    return parser


def _parse(argv: list[str]) -> argparse.Namespace:
    options = build_parser().parse(argv)
    options.converts = options.vendor_keys or options.guard
    if not options.converts and (options.wait or options.backup_dir):
        raise UsageError("--wait and --backup-dir are for converting PVs. Add --vendor-keys or --guard.")
    return options


async def _selection(client: Client, config: Config, options: argparse.Namespace) -> Selection:
    named = repairing.objects_named(options.objects, "Give pvc/NAME, sts/NAME or pv/NAME.")
    if named.claims or named.stateful_sets:
        claims = await select_claims(client, repairing.namespace_of(options, config), named.claims, named.stateful_sets)
    elif named.volumes:
        claims = None
    else:
        claims = ClaimSelection("" if options.all_namespaces else options.namespace or "")
    vendor_keys = options.vendor_keys or not options.guard
    return Selection(options.selector, options.limit, claims, tuple(named.volumes), vendor_keys, options.guard)


async def _carry_out(command: UpgradeVolumes, config: Config, options: argparse.Namespace) -> None:
    if options.converts and options.apply:
        async with exclusive_client(config, "upgrade-volumes") as writer:
            await command.convert(Replacer(writer, Patience()), options.backup_dir, wait=options.wait)
    elif options.converts:
        await command.note_unfinished(options.backup_dir)
        await command.plan_conversions(wait=options.wait)
    elif options.apply:
        await command.upgrade()
    else:
        await command.plan_upgrades()


def _goal(options: argparse.Namespace) -> Status:
    if options.converts:
        return Status.CONVERTED if options.apply else Status.TO_CONVERT
    return Status.UPGRADED if options.apply else Status.TO_UPGRADE


def _print(report: UpgradeReport, options: argparse.Namespace) -> None:
    if options.output in ("json", "yaml"):
        print_document(report, options.output)
    else:
        print_report(report, wide=options.output == "wide")


async def _run(options: argparse.Namespace) -> int:
    policy = policy_from(vars(options))
    progress = ProgressDisplay(every_volume=options.wait)
    config = config_from(options)
    async with Client(config, fence=None) as client:
        command = UpgradeVolumes(client, policy, await _selection(client, config, options), progress)
        if options.replacement is not None:
            manifest = await command.replacement_manifest(options.replacement)
            print_document(manifest, "yaml" if options.output == "yaml" else "json")
            return 0
        try:
            with closing(progress):
                await _carry_out(command, config, options)
        except BaseException:
            if progress.finished:  # What a run has done is reported even if it is interrupted.
                _print(command.report(_goal(options)), options)
            raise
    report = command.report(_goal(options))
    _print(report, options)
    return 0 if report.ok else 1


def main(argv: list[str]) -> int:
    return repairing.run(_run(_parse(argv)))
