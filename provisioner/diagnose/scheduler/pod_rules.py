"""The rules that depend on where other pods are: affinity, anti-affinity and topology spread."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from provisioner.diagnose.scheduler.nodes import NONE, Names, Nodes
from provisioner.diagnose.scheduler.pod_index import PodIndex, term_selector
from provisioner.diagnose.scheduler.rules import Rule, untolerated, wanted_nodes
from provisioner.diagnose.wording import counted, describe_selector, domains, listed, noun_for
from provisioner.kube.api.pods import Pod, PodTerm, Spread
from provisioner.kube.api.selectors import Selector, matches, narrowed

ByDomain = dict[str, list[Pod]]


def by_domain(nodes: Nodes, key: str, pods: Iterable[Pod]) -> ByDomain:
    """A pod on a node that lacks the key is in no domain."""
    found: ByDomain = defaultdict(list)
    for pod in pods:
        if (value := nodes.labels[pod.spec.node_name].get(key)) is not None:
            found[value].append(pod)
    return found


def _named(pods: Iterable[Pod], seen_from: Pod) -> str:
    own = seen_from.metadata.namespace
    metas = (pod.metadata for pod in pods)
    return listed("pod", (meta.name if meta.namespace == own else f"{meta.namespace}/{meta.name}" for meta in metas))


def _and_unlabelled(nodes: Nodes, key: str, names: Names, reason: str, subject: str) -> str:
    """`reason` is for those of the nodes that have the key."""
    lacking = names - nodes.having(key)
    if not lacking:
        return reason
    needs = f"needs the label {key}, which is missing on {listed('node', lacking)}"
    return f"{subject} {needs}" if len(lacking) == len(names) else f"{reason}, and {needs}"


def affinity_rules(nodes: Nodes, pod_index: PodIndex, pod: Pod) -> Iterator[Rule]:
    terms = pod.spec.affinity.pod_affinity.required
    if not terms:
        return
    # The scheduler counts only pods that match all the terms at once.
    partners = [
        other
        for other in pod_index.matching(terms[0], pod)
        if all(pod_index.is_about(t, pod, other) for t in terms[1:])
    ]
    places = [by_domain(nodes, term.topology_key, partners) for term in terms]
    first = not any(places) and all(pod_index.is_about(term, pod, pod) for term in terms)
    for term, place in zip(terms, places, strict=True):
        yield _affinity_rule(nodes, pod, term, place, first)


def _affinity_rule(nodes: Nodes, pod: Pod, term: PodTerm, place: ByDomain, first: bool) -> Rule:
    """The `first` pod of a group that matches itself may go to any node with the key."""
    key = term.topology_key

    def words(names: Names) -> str:
        if first:
            return _and_unlabelled(nodes, key, names, "", "its pod affinity")
        if place:
            partners = _named((other for others in place.values() for other in others), pod)
            return f"affinity with {partners} keeps it in {domains(key, place)}"
        wanted = (describe_selector(term_selector(one, pod)) for one in pod.spec.affinity.pod_affinity.required)
        where = "in the term's namespaces, " if term.namespaces or term.namespace_selector else "in its namespace, "
        return (
            f"its pod affinity needs a pod with {' and '.join(dict.fromkeys(wanted))} {where}"
            f"and none runs on a node with the label {key}"
        )

    if first:
        return Rule("podAffinity", nodes.all - nodes.having(key), words, f"Give a node the label {key}.", confines=True)
    way_out = "Start a matching pod where this one can go, or make the affinity a preferred one."
    return Rule("podAffinity", nodes.all - nodes.within(key, place), words, way_out, confines=True)


def anti_affinity_rules(nodes: Nodes, pod_index: PodIndex, pod: Pod) -> Iterator[Rule]:
    for term in pod.spec.affinity.pod_anti_affinity.required:
        way_out = f"Make the anti-affinity a preferred one, move the other pod, or add a {_domain(term.topology_key)}."
        yield _apart("podAntiAffinity", nodes, pod, term.topology_key, pod_index.matching(term, pod), way_out)
    objectors: dict[str, list[Pod]] = defaultdict(list)
    for other in pod_index.interested_in(pod):
        for term in other.spec.affinity.pod_anti_affinity.required:
            if pod_index.is_about(term, other, pod):
                objectors[term.topology_key].append(other)
    for key in sorted(objectors):
        way_out = "Change this pod's labels, or the other pod's anti-affinity."
        yield _apart("existingAntiAffinity", nodes, pod, key, objectors[key], way_out)


def _domain(key: str) -> str:
    return noun_for(key) if noun_for(key) != key else f"node with another {key}"


def _apart(kind: str, nodes: Nodes, pod: Pod, key: str, others: list[Pod], way_out: str) -> Rule:
    place = by_domain(nodes, key, others)

    def words(names: Names) -> str:
        values = nodes.values(key, names)
        culprits = _named((other for value in values for other in place[value]), pod)
        whose = "anti-affinity with" if kind == "podAntiAffinity" else "the anti-affinity of"
        return f"{whose} {culprits} excludes {domains(key, values)}"

    return Rule(kind, nodes.within(key, place), words, way_out)


def spread_counts(nodes: Nodes, pod_index: PodIndex, pod: Pod, spread: Spread) -> dict[str, int]:
    """The matching pods in each domain that counts. A node counts only with the keys of all like constraints."""
    eligible: Names = nodes.all
    for other in pod.spec.topology_spread_constraints:
        if other.when_unsatisfiable == spread.when_unsatisfiable:
            eligible = eligible & nodes.having(other.topology_key)
    if spread.node_affinity_policy == "Honor":
        eligible = eligible & wanted_nodes(nodes, pod)
    if spread.node_taints_policy == "Honor":
        eligible = eligible - NONE.union(*untolerated(nodes, pod).values())
    selector, key = narrowed(spread.label_selector, pod.metadata.labels, spread.match_label_keys), spread.topology_key
    # Unlike in every other place, an empty selector here counts no pod.
    counts = Counter(
        nodes.labels[other.spec.node_name][key]
        for other in pod_index.labelled(None if selector == Selector() else selector, pod)
        if other.metadata.namespace == pod.metadata.namespace
        and other.spec.node_name in eligible
        and not other.metadata.deletion_timestamp
    )
    return dict.fromkeys(nodes.values(key, eligible), 0) | counts


def spread_rules(nodes: Nodes, pod_index: PodIndex, pod: Pod) -> Iterator[Rule]:
    for spread in pod.spec.topology_spread_constraints:
        if spread.when_unsatisfiable == "DoNotSchedule":
            yield _spread_rule(nodes, pod, spread, spread_counts(nodes, pod_index, pod, spread))


def _spread_rule(nodes: Nodes, pod: Pod, spread: Spread, counts: dict[str, int]) -> Rule:
    key, too_few = spread.topology_key, len(counts) < spread.min_domains
    least = 0 if too_few else min(counts.values(), default=0)
    most = least + spread.max_skew - matches(spread.label_selector, pod.metadata.labels)
    full = {value for value, count in counts.items() if count > most}

    def words(names: Names) -> str:
        values = nodes.values(key, names)
        if too_few:
            against = f"only {len(counts)} of minDomains {spread.min_domains} exist"
        else:
            against = f"{least} in {domains(key, (value for value, count in counts.items() if count == least))}"
        have = counted(min((counts[value] for value in values), default=0), "matching pod")
        reason = f"topology spread (maxSkew {spread.max_skew}) excludes {domains(key, values)} ({have}, but {against})"
        return _and_unlabelled(nodes, key, names, reason, "topology spread")

    ways = [f"label the nodes with {key}"] if len(nodes.having(key)) < len(nodes.all) else []
    if full:
        ways += ["raise maxSkew", "lower minDomains" if too_few else "open the emptier domains to the pod"]
    way_out = f"{', '.join(['Use whenUnsatisfiable: ScheduleAnyway', *ways[:-1]])}, or {''.join(ways[-1:])}."
    return Rule("topologySpread", nodes.within(key, full) | (nodes.all - nodes.having(key)), words, way_out)
