"""Orders the nodes that remain by the pod's preferred terms, with the default scheduler's weights.

Each kind of preference gives every feasible node a share from 0 to 1, and the score is their weighted mean.
"""

from math import log

from provisioner.diagnose.scheduler.nodes.index import Nodes
from provisioner.diagnose.scheduler.nodes.node_set import Levels, NodeSet
from provisioner.diagnose.scheduler.pods.index import PodIndex, preferred_terms
from provisioner.diagnose.scheduler.pods.rules import spread_counts
from provisioner.diagnose.scheduler.rules import untolerated
from provisioner.kube.api.pods import Pod


def scores(nodes: Nodes, pod_index: PodIndex, pod: Pod, feasible: NodeSet) -> Levels:
    """From 0 to 100, the higher the better. Empty if nothing tells the nodes apart."""
    if len(feasible) < 2:
        return Levels({})
    parts = [
        (2, _node_affinity(nodes, pod, feasible)),
        (2, _pod_affinity(pod_index, pod, feasible)),
        (2, _spread(nodes, pod_index, pod, feasible)),
        (3, _soft_taints(nodes, pod, feasible)),
    ]
    telling = [(weight, shares) for weight, shares in parts if len(shares.sets) > 1]
    all_weights = sum(weight for weight, _ in telling)
    total = Levels({0: feasible} if telling else {})
    for weight, shares in telling:
        total = total.plus(shares, 100 * weight / all_weights)
    return total.mapped(round)


def _as_shares(points: Levels) -> Levels:
    most = max(points.sets)
    return points.mapped(lambda number: number / most) if most > 0 else Levels({})


def _node_affinity(nodes: Nodes, pod: Pod, feasible: NodeSet) -> Levels:
    if not pod.spec.affinity.node_affinity.preferred:
        return Levels({})
    points = Levels({0: feasible})
    for term in pod.spec.affinity.node_affinity.preferred:
        points = points.plus(Levels({term.weight: nodes.in_term(term.preference)}))
    return _as_shares(points)


def _soft_taints(nodes: Nodes, pod: Pod, feasible: NodeSet) -> Levels:
    taints = untolerated(nodes, pod, ("PreferNoSchedule",))
    if not taints:
        return Levels({})
    points = Levels({0: feasible})
    for tainted in taints.values():
        points = points.plus(Levels({1: tainted}))
    return _as_shares(points).mapped(lambda share: 1 - share)


def _pod_affinity(pod_index: PodIndex, pod: Pod, feasible: NodeSet) -> Levels:
    points = Levels({0: feasible})
    for term, weight in preferred_terms(pod):
        points = points.plus(pod_index.matching(term, pod).levels, weight)
    for foreign, owners in pod_index.terms_about(pod):
        if foreign.weight is not None:
            points = points.plus(owners.levels, foreign.weight)
    least = min(points.sets)
    return _as_shares(points.mapped(lambda number: number - least))


def _spread(nodes: Nodes, pod_index: PodIndex, pod: Pod, feasible: NodeSet) -> Levels:
    """A node that lacks one of the keys gets the share 0."""
    soft = [one for one in pod.spec.topology_spread_constraints if one.when_unsatisfiable == "ScheduleAnyway"]
    labelled = feasible
    for spread in soft:
        labelled &= nodes.having(spread.topology_key)
    if not soft or not labelled:
        return Levels({})
    crowding = Levels({sum(spread.max_skew - 1 for spread in soft): labelled})
    for spread in soft:
        weight = log(nodes.count_domains(spread.topology_key, labelled) + 2)
        crowding = crowding.plus(spread_counts(nodes, pod_index, pod, spread).levels, weight)
    least, most = min(crowding.sets), max(crowding.sets)
    return crowding.mapped(lambda number: (most + least - number) / most if most else 1).within(feasible)
