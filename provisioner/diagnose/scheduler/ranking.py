"""Orders the nodes that remain by the pod's preferred terms, with the default scheduler's weights."""

from collections import Counter
from collections.abc import Iterator, Mapping
from math import log

from provisioner.diagnose.scheduler.nodes import Names, Nodes
from provisioner.diagnose.scheduler.pod_index import PodIndex
from provisioner.diagnose.scheduler.pod_rules import spread_counts
from provisioner.diagnose.scheduler.rules import untolerated
from provisioner.kube.api.pods import Pod, PodTerm

Scores = Mapping[str, float]


def scores(nodes: Nodes, pod_index: PodIndex, pod: Pod, feasible: Names) -> dict[str, int]:
    """From 0 to 100, the higher the better. Empty if nothing tells the nodes apart."""
    parts = [
        (2, _node_affinity(nodes, pod, feasible)),
        (2, _pod_affinity(nodes, pod_index, pod, feasible)),
        (2, _spread(nodes, pod_index, pod, feasible)),
        (3, _soft_taints(nodes, pod, feasible)),
    ]
    parts = [(weight, part) for weight, part in parts if len(set(part.values())) > 1]
    total: dict[str, float] = dict.fromkeys(feasible, 0.0) if parts else {}
    for weight, part in parts:
        share = 100 * weight / sum(weight for weight, _ in parts)
        for name, score in part.items():
            total[name] += share * score
    return {name: round(score) for name, score in total.items()}


def _shares(points: Counter[str], feasible: Names) -> Scores:
    most = max(points.values(), default=0)
    return {name: points[name] / most for name in feasible} if most > 0 else {}


def _node_affinity(nodes: Nodes, pod: Pod, feasible: Names) -> Scores:
    points: Counter[str] = Counter()
    for term in pod.spec.affinity.node_affinity.preferred:
        points.update(dict.fromkeys(nodes.in_term(term.preference) & feasible, term.weight))
    return _shares(points, feasible)


def _soft_taints(nodes: Nodes, pod: Pod, feasible: Names) -> Scores:
    tainted = untolerated(nodes, pod, ("PreferNoSchedule",)).values()
    points = Counter(name for names in tainted for name in names if name in feasible)
    return {name: 1 - share for name, share in _shares(points, feasible).items()}


def _preferred(pod: Pod) -> Iterator[tuple[PodTerm, int]]:
    for sign, side in ((1, pod.spec.affinity.pod_affinity), (-1, pod.spec.affinity.pod_anti_affinity)):
        yield from ((one.pod_affinity_term, sign * one.weight) for one in side.preferred)


def _pod_affinity(nodes: Nodes, pod_index: PodIndex, pod: Pod, feasible: Names) -> Scores:
    pulls = [(term, weight, other) for term, weight in _preferred(pod) for other in pod_index.matching(term, pod)]
    for other in pod_index.interested_in(pod):
        # Another pod's required affinity draws this one with the weight 1.
        terms = (*_preferred(other), *((term, 1) for term in other.spec.affinity.pod_affinity.required))
        pulls += [(term, weight, other) for term, weight in terms if pod_index.is_about(term, other, pod)]
    by_domain: Counter[tuple[str, str]] = Counter()
    for term, weight, other in pulls:
        if (value := nodes.labels[other.spec.node_name].get(term.topology_key)) is not None:
            by_domain[term.topology_key, value] += weight
    points = dict.fromkeys(feasible if by_domain else (), 0)
    for (key, value), weight in by_domain.items():
        for name in nodes.domains(key)[value] & feasible:
            points[name] += weight
    least = min(points.values(), default=0)
    return _shares(Counter({name: found - least for name, found in points.items()}), feasible)


def _spread(nodes: Nodes, pod_index: PodIndex, pod: Pod, feasible: Names) -> Scores:
    soft = [one for one in pod.spec.topology_spread_constraints if one.when_unsatisfiable == "ScheduleAnyway"]
    if not soft:
        return {}
    labelled = set(feasible).intersection(*(nodes.having(spread.topology_key) for spread in soft))
    crowding = dict.fromkeys(labelled, 0.0)
    for spread in soft:
        counts, key = spread_counts(nodes, pod_index, pod, spread), spread.topology_key
        weight = log(len(nodes.values(key, labelled)) + 2)
        for name in labelled:
            crowding[name] += counts.get(nodes.labels[name][key], 0) * weight + spread.max_skew - 1
    least, most = min(crowding.values(), default=0), max(crowding.values(), default=0)
    shares = {name: (most + least - found) / most if most else 1.0 for name, found in crowding.items()}
    return dict.fromkeys(feasible, 0.0) | shares
