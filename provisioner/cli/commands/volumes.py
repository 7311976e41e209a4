"""`csi-provisioner volumes`: each PV, and whether anything uses it."""

from functools import partial

from provisioner.cli import common
from provisioner.cli.parser import Parser
from provisioner.diagnose.inventory.listing import inventory
from provisioner.diagnose.inventory.render import show_inventory, write_csv
from provisioner.diagnose.state.kinds import Wanted


def build_parser() -> Parser:
    parser = Parser(
        "volumes",
        usage="%(prog)s [-n NAMESPACE | -A] [--unused] [FLAGS]",
        description="List each PV with its state, claim, class, zone, size and age. Changes nothing.",
        epilog="Exit status: 0, 1 if --unused cannot tell of some PV, 2 if the command could not run.",
    )
    parser.add_example("List the disks that no pod uses.", "-A --unused")
    parser.add_example("Make a spreadsheet from a support bundle.", "-f bundle.tar.gz -o csv")
    parser.add_argument("-A", "--all-namespaces", action="store_true", help="List all PVs, also those without a claim.")
    parser.add_argument("--unused", action="store_true", help="List only the PVs that no pod uses.")
    parser.add_argument(
        "-o", "--output", choices=("text", "wide", "json", "yaml", "csv"), default="text", help="wide shortens no list."
    )
    common.add_input_flags(parser)
    return parser


def main(argv: list[str]) -> int:
    args = build_parser().parse(argv)
    local = not args.all_namespaces
    wanted = [Wanted("PersistentVolume"), Wanted("Node"), Wanted("PersistentVolumeClaim", local), Wanted("Pod", local)]
    state = common.read_state(args, wanted)
    # Files have no current namespace, so without -n all of theirs count.
    everywhere = args.all_namespaces or not (args.namespace or state.live)
    report = inventory(state, None if everywhere else state.namespace, only_unused=args.unused)
    show = write_csv if args.output == "csv" else partial(show_inventory, state.now)
    return common.answer(args, report, state.notes, show)
