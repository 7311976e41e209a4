"""A rule keeps a pod off some nodes. Here are those that concern only the pod and the node."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from provisioner.diagnose.scheduler.nodes.index import Nodes
from provisioner.diagnose.scheduler.nodes.node_set import NodeSet
from provisioner.diagnose.wording import describe_selector, describe_terms
from provisioner.kube.api.pods import Pod, Toleration
from provisioner.kube.api.selectors import Selector
from provisioner.kube.api.types import Taint
from provisioner.topology.segments import short_list

CORDON = Taint("node.kubernetes.io/unschedulable", "", "NoSchedule")
HARD_EFFECTS = ("NoSchedule", "NoExecute")
_MOST_TAINT_RULES = 5
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,18}")


class Rule(NamedTuple):
    kind: str
    excluded: NodeSet
    words: Callable[[NodeSet], str]  # The reason, for the given ones of the excluded nodes.
    remedy: str
    gist: str  # The reason without the names of pods, claims or nodes, by which like cases are grouped.
    confines: bool = False  # Whether it says where the pod must go, rather than where it must not.
    claim: str = ""  # The claim whose own state is the reason, if any.
    awaits_volume: bool = False  # Whether the rule says only that this claim has no volume yet, and not why.
    cause: str = ""  # A fault that other objects share, as the sentence by which they are grouped.
    scheduler_checks: bool = True  # If not, the scheduler would choose a node that only this rule excludes.
    certain: bool = True  # Only a risk can be uncertain.


def confining(kind: str, excluded: NodeSet, text: str, remedy: str, gist: str = "") -> Rule:
    return Rule(kind, excluded, lambda _: text, remedy, gist or text, confines=True)


def tolerates(pod: Pod, taint: Taint) -> bool:
    return any(
        one.effect in ("", taint.effect) and one.key in ("", taint.key) and _accepts(one, taint.value)
        for one in pod.spec.tolerations
    )


def _accepts(toleration: Toleration, value: str) -> bool:
    if toleration.operator not in ("Gt", "Lt"):
        return toleration.operator == "Exists" or toleration.value == value
    if not (_WHOLE_NUMBER.fullmatch(value) and _WHOLE_NUMBER.fullmatch(toleration.value)):
        return False
    return int(value) > int(toleration.value) if toleration.operator == "Gt" else int(value) < int(toleration.value)


def untolerated(nodes: Nodes, pod: Pod, effects: tuple[str, ...] = HARD_EFFECTS) -> dict[Taint, NodeSet]:
    return {
        taint: names for taint, names in nodes.tainted.items() if taint.effect in effects and not tolerates(pod, taint)
    }


def wanted_nodes(nodes: Nodes, pod: Pod) -> NodeSet:
    """Those that pass the pod's nodeSelector and required node affinity."""
    return nodes.matching(Selector(pod.spec.node_selector)) & nodes.selected(pod.spec.affinity.node_affinity.required)


def name_rule(nodes: Nodes, pod: Pod) -> Iterator[Rule]:
    if name := pod.spec.node_name:
        missing = "" if name in nodes.all else ", and there is no such node"
        text = f"its nodeName is {name}{missing}"
        remedy = "Create the pod again without spec.nodeName."
        yield confining("nodeName", nodes.all - {name}, text, remedy, f"it is assigned to a node{missing}")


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
    taints = untolerated(nodes, pod, ("NoExecute",) if pod.spec.node_name else HARD_EFFECTS)
    if not pod.spec.node_name and not tolerates(pod, CORDON):
        yield Rule(
            "cordon",
            nodes.cordoned | taints.pop(CORDON, nodes.none),
            lambda names: f"a cordon excludes {nodes.describe(names)}",
            "Uncordon a node with `kubectl uncordon`.",
            "nodes are cordoned",
        )
    # Each key gets a rule of its own, but for the last rule, which takes all keys that remain.
    keys = sorted({taint.key for taint in taints})
    rule_number = {key: min(number, _MOST_TAINT_RULES - 1) for number, key in enumerate(keys)}
    groups: dict[int, dict[Taint, NodeSet]] = defaultdict(dict)
    for taint, names in taints.items():
        groups[rule_number[taint.key]][taint] = names
    for number in sorted(groups):
        yield _taint_rule(nodes, groups[number])


def _taint_rule(nodes: Nodes, taints: dict[Taint, NodeSet]) -> Rule:
    def words(names: NodeSet) -> str:
        met = (taint for taint, tainted in taints.items() if not tainted.isdisjoint(names))
        return f"the taint {short_list(sorted(map(_spelled, met)), 3)} excludes {nodes.describe(names)}"

    gist = f"it does not tolerate the taint {short_list(sorted({taint.key for taint in taints}), 3)}"
    return Rule("taint", nodes.union(taints.values()), words, "Give the pod a toleration, or remove the taint.", gist)


def _spelled(taint: Taint) -> str:
    return f"{taint.key}={taint.value}:{taint.effect}" if taint.value else f"{taint.key}:{taint.effect}"
