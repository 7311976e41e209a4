"""A rule keeps a pod off some nodes. Here are those that concern only the pod and the node."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from provisioner.diagnose.scheduler.nodes import NONE, Names, Nodes
from provisioner.diagnose.wording import describe_selector, describe_terms
from provisioner.kube.api.pods import Pod
from provisioner.kube.api.selectors import Selector
from provisioner.kube.api.types import Taint
from provisioner.topology.segments import some

CORDON = Taint("node.kubernetes.io/unschedulable", "", "NoSchedule")
HARD = ("NoSchedule", "NoExecute")
_MOST_TAINT_RULES = 5


class Rule(NamedTuple):
    """`words` gives the reason for some of the excluded nodes. A rule that `confines` says where the pod must go."""

    kind: str
    excluded: Names
    words: Callable[[Names], str]
    way_out: str
    confines: bool = False


def confining(kind: str, excluded: Names, text: str, way_out: str) -> Rule:
    return Rule(kind, excluded, lambda _: text, way_out, confines=True)


def tolerates(pod: Pod, taint: Taint) -> bool:
    return any(
        one.effect in ("", taint.effect)
        and one.key in ("", taint.key)
        and (one.operator == "Exists" or (one.operator in ("", "Equal") and one.value == taint.value))
        for one in pod.spec.tolerations
    )


def untolerated(nodes: Nodes, pod: Pod, effects: tuple[str, ...] = HARD) -> dict[Taint, set[str]]:
    return {t: names for t, names in nodes.tainted.items() if t.effect in effects and not tolerates(pod, t)}


def wanted_nodes(nodes: Nodes, pod: Pod) -> Names:
    """Those that pass the pod's nodeSelector and required node affinity."""
    return nodes.matching(Selector(pod.spec.node_selector)) & nodes.selected(pod.spec.affinity.node_affinity.required)


def name_rule(nodes: Nodes, pod: Pod) -> Iterator[Rule]:
    if name := pod.spec.node_name:
        text = f"its nodeName is {name}" + ("" if name in nodes.all else ", and there is no such node")
        yield confining("nodeName", nodes.all - {name}, text, "Create the pod again without spec.nodeName.")


def label_rules(nodes: Nodes, pod: Pod) -> Iterator[Rule]:
    if pod.spec.node_selector:
        selector = Selector(pod.spec.node_selector)
        picked = nodes.matching(selector)
        text = f"its nodeSelector needs {describe_selector(selector)}{nodes.remark(picked)}"
        yield confining("nodeSelector", nodes.all - picked, text, "Change the nodeSelector, or label a node.")
    if (required := pod.spec.affinity.node_affinity.required) is not None:
        picked = nodes.selected(required)
        text = f"its node affinity needs {describe_terms(required)}{nodes.remark(picked)}"
        yield confining("nodeAffinity", nodes.all - picked, text, "Widen the pod's node affinity, or label a node.")


def taint_rules(nodes: Nodes, pod: Pod) -> Iterator[Rule]:
    """A pod that names its node passes the scheduler by, so only a taint that evicts can keep it away."""
    taints = untolerated(nodes, pod, ("NoExecute",) if pod.spec.node_name else HARD)
    if not pod.spec.node_name and not tolerates(pod, CORDON):
        yield Rule(
            "cordon",
            nodes.cordoned | taints.pop(CORDON, NONE),
            lambda names: f"a cordon excludes {nodes.describe(names)}",
            "Uncordon a node with `kubectl uncordon`.",
        )
    keys = sorted({taint.key for taint in taints})
    place = {key: min(number, _MOST_TAINT_RULES - 1) for number, key in enumerate(keys)}
    groups: dict[int, dict[Taint, set[str]]] = defaultdict(dict)
    for taint, names in taints.items():
        groups[place[taint.key]][taint] = names
    for number in sorted(groups):
        yield _taint_rule(nodes, groups[number])


def _taint_rule(nodes: Nodes, taints: dict[Taint, set[str]]) -> Rule:
    def words(names: Names) -> str:
        met = (taint for taint, tainted in taints.items() if not tainted.isdisjoint(names))
        spelled = sorted(f"{t.key}{'=' if t.value else ''}{t.value}:{t.effect}" for t in met)
        return f"the taint {some(spelled, 3)} excludes {nodes.describe(names)}"

    return Rule("taint", NONE.union(*taints.values()), words, "Give the pod a toleration, or remove the taint.")
