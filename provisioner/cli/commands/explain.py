"""`csi-provisioner explain`: where claims, PVs and pods stand, and why they are stuck."""

import argparse
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from provisioner.cli import common
from provisioner.cli.parser import Parser
from provisioner.diagnose.explain.claims import explain_claim
from provisioner.diagnose.explain.pod_answer import explain_pod
from provisioner.diagnose.explain.render import show_claim, show_pod, show_triage, show_volume
from provisioner.diagnose.explain.triage import (
    CLAIM,
    DEPLOYMENT,
    POD,
    SNAPSHOT,
    STATEFUL_SET,
    VOLUME,
    Subject,
    explain_named,
    scope_of,
    triage,
)
from provisioner.diagnose.explain.volumes import explain_volume
from provisioner.diagnose.state.cluster_state import ClusterState
from provisioner.diagnose.state.kinds import Wanted
from provisioner.diagnose.state.thinning import RESIZE_ASKED
from provisioner.errors import UsageError

_NAMESPACE = "Namespace"
_SPELLINGS = {
    POD: ("po",),
    CLAIM: ("pvc", "claim"),
    VOLUME: ("pv",),
    STATEFUL_SET: ("sts",),
    DEPLOYMENT: ("deploy",),
    SNAPSHOT: ("vs",),
    _NAMESPACE: ("ns",),
}
_USAGE = "Give pvc/NAME, pod/NAME, pv/NAME or sts/NAME, or no object for all that is stuck in the namespace."


class Operand(NamedTuple):
    kind: str
    name: str
    namespace: str = ""


def build_parser() -> Parser:
    parser = common.parser_for(
        "explain",
        "[-A | KIND/NAME...]",
        "Say where claims, PVs and pods stand, and why they are stuck. Without an object, list all that is stuck in "
        "the namespace, grouped by cause. Changes nothing.",
    )
    parser.add_argument(
        "object",
        nargs="*",
        metavar="KIND/NAME",
        help="KIND is pvc, pod, pv, sts, deploy or vs. `KIND NAME...` and KIND/NAMESPACE/NAME work too.",
    )
    parser.add_argument("-A", "--all-namespaces", action="store_true", help="List all that is stuck in the cluster.")
    parser.add_example("Say why one claim is stuck.", "pvc/data -n shop")
    parser.add_example("List all that is stuck in the cluster.", "-A")
    return parser


def main(argv: list[str]) -> int:
    args = common.parse(build_parser(), argv)
    operands = _operands(args.object)
    if args.all_namespaces and operands:
        raise UsageError("-A lists all that is stuck, and takes no object. Name an object's namespace with -n.")
    if len(operands) == 1 and operands[0].kind == _NAMESPACE:
        args.namespace = operands.pop().name
    state = common.read_state(args, _wanted(operands))
    if not operands:
        return _answer_for_all(args, state)
    subjects = [Subject(kind, common.find(state, args, kind, name, namespace)) for kind, name, namespace in operands]
    cluster = common.cluster_with_sidecars(state, args)
    match subjects:
        case [(kind, pod)] if kind == POD:
            return common.answer(args, explain_pod(cluster, pod), state.notes, show_pod)
        case [(kind, claim)] if kind == CLAIM:
            return common.answer(args, explain_claim(cluster, claim), state.notes, show_claim)
        case [(kind, volume)] if kind == VOLUME:
            return common.answer(args, explain_volume(cluster, volume), state.notes, show_volume)
    heading = ", ".join(subject.title for subject in subjects)
    return common.answer(args, explain_named(cluster, subjects), state.notes, partial(show_triage, heading))


def _answer_for_all(args: argparse.Namespace, state: ClusterState) -> int:
    """Files have no current namespace, so without -n all of theirs count."""
    if all(kind in state.unread and not state.tables[kind] for kind in (CLAIM, VOLUME, POD)):
        raise UsageError("No permission to list claims, PVs or pods, so nothing can be judged. Check -n and --as.")
    everywhere = args.all_namespaces or not (args.namespace or state.live)
    namespace = None if everywhere else state.namespace
    if not (state.live or state.knows(CLAIM, namespace or "") or any(scope_of(state, namespace))):
        raise UsageError(
            f"The files hold no claim, PV or pod with volumes{f' in namespace {namespace}' if namespace else ''}, so "
            "nothing can be judged. Check -n, or add the output of `kubectl get pvc,pv,pods -A -o json` with -f."
        )
    report = triage(common.cluster_with_sidecars(state, args), namespace)
    heading = "All namespaces" if everywhere else f"Namespace {state.namespace}"
    return common.answer(args, report, state.notes, partial(show_triage, heading))


def _operands(words: Sequence[str]) -> list[Operand]:
    """Either each word has its kind, or the first word is the kind of all the others."""
    if len(words) > 1 and "/" not in words[0]:
        words = [f"{words[0]}/{name}" for name in words[1:]]
    operands = []
    for word in dict.fromkeys(words):
        parts = word.split("/")
        namespace = parts.pop(1) if len(parts) == 3 else ""
        operands.append(Operand(*common.object_named(parts, _SPELLINGS, _USAGE), namespace))
    if len(operands) > 1 and any(operand.kind == _NAMESPACE for operand in operands):
        raise UsageError("A namespace must be the only operand. For all namespaces, give -A.")
    return operands


def _wanted(operands: Sequence[Operand]) -> list[Wanted]:
    """The events of PVs are in the namespace `default`, and those of other objects in their own."""
    names = {operand.kind: operand.name for operand in operands}
    local = bool(operands) and not any(operand.namespace or operand.kind == VOLUME for operand in operands)
    kinds = (*common.FOR_PLACEMENT, *common.FOR_SIDECARS)
    warnings = Wanted("Event", local=local, query={"fieldSelector": "type=Warning"})
    resizes = Wanted("Event", local=local, query={"fieldSelector": f"reason={RESIZE_ASKED}"})
    return [*(Wanted(kind, name=names.get(kind, "")) for kind in kinds), warnings, resizes]
