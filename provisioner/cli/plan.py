"""`csi-provisioner plan`: where manifests' pods and volumes would go, before they are applied."""

from provisioner.cli import flags, inquiry
from provisioner.errors import UsageError
from provisioner.explain.kinds import Wanted
from provisioner.explain.planning import plan
from provisioner.explain.render import show_plan


def main(argv: list[str]) -> int:
    parser = inquiry.parser_for(
        "plan", "-f FILE...", "Say where manifests' pods and volumes would go. Changes nothing."
    )
    parser.add_argument("more", nargs="*", metavar="FILE", help="More files, as the shell gives them for -f *.yaml.")
    args = inquiry.parse(parser, argv)
    args.filename += args.more
    if not args.filename:
        raise UsageError("Give the manifests to plan with -f FILE, -f FOLDER or -f - for standard input.")
    snapshot = inquiry.read_snapshot(args, map(Wanted, inquiry.FOR_PLACEMENT), needs_nodes=True)
    if "Node" in snapshot.unread and not snapshot.nodes:
        raise UsageError("No permission to list nodes, so nothing can be placed. Grant it, or give the nodes with -f.")
    return inquiry.answer(
        args, plan(inquiry.cluster_of(snapshot, flags.parse(args.sidecar))), snapshot.notes, show_plan
    )
