"""`csi-provisioner explain`: where a claim or pod stands, and why it is stuck."""

from provisioner.cli import common, flags
from provisioner.cli.parser import Parser
from provisioner.diagnose.explain.claims import explain_claim
from provisioner.diagnose.explain.pods import explain_pod
from provisioner.diagnose.explain.render import show_claim, show_pod
from provisioner.diagnose.snapshot.kinds import Wanted

_SPELLINGS = {"Pod": ("po",), "PersistentVolumeClaim": ("pvc", "claim")}
_WARNINGS = Wanted("Event", True, {"fieldSelector": "involvedObject.kind=PersistentVolumeClaim,type=Warning"})


def build_parser() -> Parser:
    parser = common.parser_for(
        "explain", "pvc/NAME|pod/NAME", "Say where a claim or pod stands, and why it is stuck. Changes nothing."
    )
    parser.add_argument("object", nargs="+", metavar="pvc/NAME|pod/NAME", help="Or two words, as in `pod NAME`.")
    return parser


def main(argv: list[str]) -> int:
    args = common.parse(build_parser(), argv)
    kind, name = common.object_named(args.object, _SPELLINGS, "Give pvc/NAME or pod/NAME.")
    wanted = [Wanted(each, name=name if each == kind else "") for each in common.FOR_PLACEMENT]
    snapshot = common.read_snapshot(args, [*wanted, _WARNINGS])
    subject = common.find(snapshot, args, kind, name)
    cluster = common.cluster_of(snapshot, flags.parse(args.sidecar))
    if kind == "Pod":
        return common.answer(args, explain_pod(cluster, subject), snapshot.notes, show_pod)
    return common.answer(args, explain_claim(cluster, subject), snapshot.notes, show_claim)
