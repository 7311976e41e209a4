"""The rules that depend on where other pods are: affinity, anti-affinity and topology spread."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from provisioner.diagnose.scheduler.nodes.index import Nodes
from provisioner.diagnose.scheduler.nodes.node_set import NodeSet
from provisioner.diagnose.scheduler.pods.counts import DomainCounts, DomainPods
from provisioner.diagnose.scheduler.pods.index import (
    PodFilter,
    PodIndex,
    expressions_or_none,
    filter_of,
    term_selector,
)
from provisioner.diagnose.scheduler.rules import Rule, untolerated, wanted_nodes
from provisioner.diagnose.wording import counted, describe_selector, domains, listed, noun_for
from provisioner.kube.api.pods import Pod, PodTerm, Spread
from provisioner.kube.api.selectors import matches, narrowed


def _pods_in(nodes: Nodes, groups: Sequence[DomainPods], names: NodeSet, seen_from: Pod) -> str:
    """Names the pods in the domains of these nodes. Those of other namespaces go by both parts of their name."""
    own_namespace = seen_from.metadata.namespace

    def describe() -> str:
        values = nodes.values(groups[0].key, names)
        metas = (pod.metadata for counts in groups for value in values for pod in counts.pods.get(value, ()))
        return listed("pod", (m.name if m.namespace == own_namespace else f"{m.namespace}/{m.name}" for m in metas))

    return groups[0].described((names, own_namespace), describe) if len(groups) == 1 else describe()


def _domains_of(nodes: Nodes, counts: DomainCounts, names: NodeSet) -> str:
    return counts.described(names, lambda: domains(counts.key, nodes.values(counts.key, names)))


def _and_unlabelled(nodes: Nodes, key: str, names: NodeSet, reason: str, subject: str) -> str:
    """`reason` is for those of the nodes that have the key."""
    lacking = names - nodes.having(key)
    if not lacking:
        return reason
    needs = f"needs the label {key}, which is missing on {lacking.listed()}"
    return f"{subject} {needs}" if lacking == names else f"{reason}, and {needs}"


def affinity_rules(nodes: Nodes, pod_index: PodIndex, pod: Pod) -> Iterator[Rule]:
    terms = pod.spec.affinity.pod_affinity.required
    # The scheduler counts only pods that match all the terms at once.
    filters = tuple(filter_of(term, pod) for term in terms)
    partners = [pod_index.passing(filters, term.topology_key) for term in terms]
    is_first = not any(counts.pods for counts in partners) and all(pod_index.passes(pod, one) for one in filters)
    for term, counts in zip(terms, partners, strict=True):
        yield _first_of_group_rule(nodes, term.topology_key) if is_first else _affinity_rule(nodes, pod, term, counts)


def _first_of_group_rule(nodes: Nodes, key: str) -> Rule:
    """The first pod of a group that matches itself may go to any node with the key."""
    return Rule(
        "podAffinity",
        nodes.all - nodes.having(key),
        lambda names: _and_unlabelled(nodes, key, names, "", "its pod affinity"),
        f"Give a node the label {key}.",
        f"its pod affinity needs nodes with the label {key}",
        confines=True,
    )


def _affinity_rule(nodes: Nodes, pod: Pod, term: PodTerm, partners: DomainPods) -> Rule:
    near = partners.occupied

    def words(_: NodeSet) -> str:
        if near:
            others = _pods_in(nodes, [partners], near, pod)
            return f"affinity with {others} keeps it in {_domains_of(nodes, partners, near)}"
        wanted = (describe_selector(term_selector(one, pod)) for one in pod.spec.affinity.pod_affinity.required)
        where = "in the term's namespaces" if term.namespaces or term.namespace_selector else "in its namespace"
        return (
            f"its pod affinity needs a pod with {' and '.join(dict.fromkeys(wanted))} {where}, "
            f"and none runs on a node with the label {term.topology_key}"
        )

    remedy = "Start a matching pod where this one can go, or make the affinity a preferred one."
    gist = "its pod affinity keeps it near other pods" if near else "no pod matches its pod affinity"
    return Rule("podAffinity", nodes.all - near, words, remedy, gist, confines=True)


def anti_affinity_rules(nodes: Nodes, pod_index: PodIndex, pod: Pod) -> Iterator[Rule]:
    for term in pod.spec.affinity.pod_anti_affinity.required:
        yield _own_anti_affinity_rule(nodes, pod, pod_index.matching(term, pod))
    objectors: dict[str, list[DomainPods]] = defaultdict(list)
    for foreign, owners in pod_index.terms_about(pod):
        if foreign.weight is None and owners.pods:
            objectors[foreign.topology_key].append(owners)
    for key in sorted(objectors):
        yield _foreign_anti_affinity_rule(nodes, pod, objectors[key])


def _own_anti_affinity_rule(nodes: Nodes, pod: Pod, others: DomainPods) -> Rule:
    noun = noun_for(others.key)
    domain = noun if noun != others.key else f"node with another {others.key}"

    def words(names: NodeSet) -> str:
        return (
            f"anti-affinity with {_pods_in(nodes, [others], names, pod)} excludes {_domains_of(nodes, others, names)}"
        )

    remedy = f"Make the anti-affinity a preferred one, move the other pod, or add a {domain}."
    return Rule("podAntiAffinity", others.occupied, words, remedy, f"its anti-affinity needs a {noun} to itself")


def _foreign_anti_affinity_rule(nodes: Nodes, pod: Pod, groups: list[DomainPods]) -> Rule:
    def words(names: NodeSet) -> str:
        owners = _pods_in(nodes, groups, names, pod)
        return f"the anti-affinity of {owners} excludes {_domains_of(nodes, groups[0], names)}"

    excluded = nodes.union(counts.occupied for counts in groups)
    remedy = "Change this pod's labels, or the other pod's anti-affinity."
    return Rule("existingAntiAffinity", excluded, words, remedy, "the anti-affinity of other pods keeps it away")


def spread_counts(nodes: Nodes, pod_index: PodIndex, pod: Pod, spread: Spread) -> DomainCounts:
    """The matching pods in each domain that counts. A node counts only with the keys of all like constraints."""
    eligible = nodes.all
    for other in pod.spec.topology_spread_constraints:
        if other.when_unsatisfiable == spread.when_unsatisfiable:
            eligible &= nodes.having(other.topology_key)
    if spread.node_affinity_policy == "Honor":
        eligible &= wanted_nodes(nodes, pod)
    if spread.node_taints_policy == "Honor":
        eligible -= nodes.union(untolerated(nodes, pod).values())
    selector = narrowed(spread.label_selector, pod.metadata.labels, spread.match_label_keys)
    # Unlike in every other place, an empty selector here counts no pod.
    labels = expressions_or_none(selector) or None
    wanted = PodFilter(labels, (pod.metadata.namespace,), counts_terminating=False)
    return pod_index.counts(wanted, spread.topology_key, eligible)


def spread_rules(nodes: Nodes, pod_index: PodIndex, pod: Pod) -> Iterator[Rule]:
    for spread in pod.spec.topology_spread_constraints:
        if spread.when_unsatisfiable == "DoNotSchedule":
            yield _spread_rule(nodes, pod, spread, spread_counts(nodes, pod_index, pod, spread))


def _spread_rule(nodes: Nodes, pod: Pod, spread: Spread, counts: DomainCounts) -> Rule:
    key, levels = spread.topology_key, counts.levels
    existing = nodes.count_domains(key, counts.counted)
    too_few = existing < spread.min_domains
    least = 0 if too_few else min(levels.sets)
    itself = 1 if matches(spread.label_selector, pod.metadata.labels) else 0
    full = levels.where(lambda count: count + itself - least > spread.max_skew, nodes.all)
    unlabelled = nodes.all - nodes.having(key)

    def words(names: NodeSet) -> str:
        if too_few:
            against = f"only {existing} of minDomains {spread.min_domains} exist"
        else:
            against = f"{least} in {_domains_of(nodes, counts, levels.sets[least])}"
        have = counted(int(min(levels.within(names & full).sets, default=0)), "matching pod")
        excluded = _domains_of(nodes, counts, names)
        reason = f"topology spread (maxSkew {spread.max_skew}) excludes {excluded} ({have}, but {against})"
        return _and_unlabelled(nodes, key, names, reason, "topology spread")

    options = ["Use whenUnsatisfiable: ScheduleAnyway"]
    if unlabelled:
        options.append(f"label the nodes with {key}")
    if full:
        options += ["raise maxSkew", "lower minDomains" if too_few else "open the emptier domains to the pod"]
    remedy = f"{', '.join(options[:-1])}, or {options[-1]}."
    return Rule(
        "topologySpread", full | unlabelled, words, remedy, f"its topology spread by {noun_for(key)} is at its limit"
    )
