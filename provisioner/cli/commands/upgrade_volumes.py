"""`csi-provisioner upgrade-volumes`: gives existing PVs the node affinity that new ones get."""

import argparse
from contextlib import closing
from pathlib import Path

from provisioner import logs
from provisioner.cli import lifetime
from provisioner.cli.cluster import config_from
from provisioner.cli.output import print_document
from provisioner.cli.parser import Flag, Parser
from provisioner.cli.topology_flags import add_topology_flags, policy_from
from provisioner.cli.upgrade_report import ProgressDisplay, print_report
from provisioner.cli.values import integer
from provisioner.errors import UsageError
from provisioner.kube.api.selectors import parse_selector
from provisioner.kube.api.types import Expression
from provisioner.kube.client import Client
from provisioner.repair.upgrade.command import Selection, UpgradeVolumes
from provisioner.repair.upgrade.converter import Patience
from provisioner.repair.upgrade.results import Status, UpgradeReport

_CONNECTIONS = 16  # Enough that a hold need not queue behind the conversions in hand.


def _label_selector(text: str) -> tuple[Expression, ...]:
    try:
        return parse_selector(text)
    except ValueError as mistake:
        raise ValueError(f"a label selector, but {mistake}") from None


_SELECTOR = Flag("selector", _label_selector, "", "Look only at the PVs whose labels match, as with kubectl.")
_LIMIT = Flag("limit", integer(1), "", "Change at most this many PVs.")


def build_parser() -> Parser:
    parser = Parser(
        "upgrade-volumes",
        description="Gives node affinity to PVs that have only zone and region labels. With --vendor-keys, it converts "
        "PVs whose affinity names a driver's own key instead. It never touches a disk, and without --apply it only "
        "shows its plan.",
        epilog="Exit status: 0, also with PVs that were skipped or in use; 1 if a PV could not be written, or is left "
        "half converted; 2 if the command could not run.",
    )
    add = parser.add_argument
    parser.add_cluster_flags()
    action = parser.add_mutually_exclusive_group().add_argument
    action("--apply", action="store_true", help="Carry the plan out.")
    action("--replacement", metavar="PV", help="Only print the manifest with which to re-create this PV by hand.")
    add("--vendor-keys", action="store_true", help="Convert the PVs whose affinity names a driver's own key.")
    add("--backup-dir", type=Path, metavar="DIR", help="Where --vendor-keys --apply saves each old and new PV.")
    add("--wait", action="store_true", help="With --vendor-keys: also convert each PV in use, when its pod restarts.")
    add("-l", "--selector", type=_SELECTOR.read, default=(), metavar="SELECTOR", help=_SELECTOR.help)
    add("--limit", type=_LIMIT.read, metavar="NUMBER", help=_LIMIT.help)
    add("-o", "--output", choices=("text", "wide", "json", "yaml"), default="text", help="wide lists every PV.")
    add_topology_flags(parser)
    parser.add_example("Show which PVs would get node affinity.", "")
    parser.add_example(
        "Convert the first ten PVs that name a driver's own key.",
        "--vendor-keys --limit=10 --apply --backup-dir=backups",
    )
    return parser


def _parse(argv: list[str]) -> argparse.Namespace:
    options = build_parser().parse(argv)
    if not options.vendor_keys and (options.wait or options.backup_dir):
        raise UsageError("--wait and --backup-dir are for converting vendor keys. Add --vendor-keys.")
    if options.vendor_keys and options.apply and not options.backup_dir:
        raise UsageError(
            "Converting deletes PVs and creates them again, so it needs a folder to save them in. "
            "Add --backup-dir DIR, on storage that outlives this process."
        )
    return options


async def _carry_out(command: UpgradeVolumes, options: argparse.Namespace) -> None:
    if options.vendor_keys and options.apply:
        await command.convert(options.backup_dir, Patience(), wait=options.wait)
    elif options.vendor_keys:
        await command.plan_conversions(wait=options.wait)
        if options.backup_dir:
            command.note_unfinished(await command.backups_in(options.backup_dir))
    elif options.apply:
        await command.upgrade()
    else:
        await command.plan_upgrades()


def _goal(options: argparse.Namespace) -> Status:
    if options.vendor_keys:
        return Status.CONVERTED if options.apply else Status.TO_CONVERT
    return Status.UPGRADED if options.apply else Status.TO_UPGRADE


def _print(report: UpgradeReport, options: argparse.Namespace) -> None:
    if options.output in ("json", "yaml"):
        print_document(report, options.output)
    else:
        needs_folder = options.vendor_keys and not options.backup_dir
        print_report(report, "--apply --backup-dir DIR" if needs_folder else "--apply", wide=options.output == "wide")


async def _run(options: argparse.Namespace) -> int:
    policy = policy_from(vars(options))
    progress = ProgressDisplay(every_volume=options.wait)
    async with Client(config_from(options), connections=_CONNECTIONS, fence=None) as client:
        command = UpgradeVolumes(client, policy, Selection(options.selector, options.limit), progress)
        if options.replacement is not None:
            manifest = await command.replacement_manifest(options.replacement)
            print_document(manifest, "yaml" if options.output == "yaml" else "json")
            return 0
        try:
            with closing(progress):
                await _carry_out(command, options)
        except BaseException:
            if progress.finished:  # What a run has done is reported even if it is interrupted.
                _print(command.report(_goal(options)), options)
            raise
    report = command.report(_goal(options))
    _print(report, options)
    return 0 if report.ok else 1


def main(argv: list[str]) -> int:
    options = _parse(argv)
    logs.configure()
    return lifetime.run(_run(options), stopped=143)
