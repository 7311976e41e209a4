"""`csi-provisioner explain`: where a claim or pod stands, and why it is stuck."""

from provisioner.cli import flags, inquiry
from provisioner.explain.claims import explain_claim
from provisioner.explain.kinds import Wanted
from provisioner.explain.pods import explain_pod
from provisioner.explain.render import show_claim, show_pod

_SPELLINGS = {"Pod": ("po",), "PersistentVolumeClaim": ("pvc", "claim")}
_WARNINGS = Wanted("Event", True, {"fieldSelector": "involvedObject.kind=PersistentVolumeClaim,type=Warning"})


def main(argv: list[str]) -> int:
    parser = inquiry.parser_for(
        "explain", "pvc/NAME|pod/NAME", "Say where a claim or pod stands, and why it is stuck. Changes nothing."
    )
    parser.add_argument("object", nargs="+", metavar="pvc/NAME|pod/NAME", help="Or two words, as in `pod NAME`.")
    args = inquiry.parse(parser, argv)
    kind, name = inquiry.object_named(args.object, _SPELLINGS, "Give pvc/NAME or pod/NAME.")
    wanted = [Wanted(each, name=name if each == kind else "") for each in inquiry.FOR_PLACEMENT]
    snapshot = inquiry.read_snapshot(args, [*wanted, _WARNINGS])
    subject = inquiry.find(snapshot, args, kind, name)
    cluster = inquiry.cluster_of(snapshot, flags.parse(args.sidecar))
    if kind == "Pod":
        return inquiry.answer(args, explain_pod(cluster, subject), snapshot.notes, show_pod)
    return inquiry.answer(args, explain_claim(cluster, subject), snapshot.notes, show_claim)
