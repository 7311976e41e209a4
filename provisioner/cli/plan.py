"""`csi-provisioner plan`: where manifests' pods and volumes would go, before they are applied."""

from provisioner.cli import common, flags
from provisioner.cli.parser import Parser
from provisioner.diagnose.plan.planning import plan
from provisioner.diagnose.plan.render import show_plan
from provisioner.diagnose.snapshot.kinds import Wanted
from provisioner.errors import UsageError


def build_parser() -> Parser:
    parser = common.parser_for("plan", "-f FILE...", "Say where manifests' pods and volumes would go. Changes nothing.")
    parser.add_argument("more", nargs="*", metavar="FILE", help="More files, as the shell gives them for -f *.yaml.")
    return parser


def main(argv: list[str]) -> int:
    args = common.parse(build_parser(), argv)
    args.filename += args.more
    if not args.filename:
        raise UsageError("Give the manifests to plan with -f FILE, -f FOLDER or -f - for standard input.")
    snapshot = common.read_snapshot(args, map(Wanted, common.FOR_PLACEMENT), needs_nodes=True)
    if "Node" in snapshot.unread and not snapshot.nodes:
        raise UsageError("No permission to list nodes, so nothing can be placed. Grant it, or give the nodes with -f.")
    return common.answer(args, plan(common.cluster_of(snapshot, flags.parse(args.sidecar))), snapshot.notes, show_plan)
