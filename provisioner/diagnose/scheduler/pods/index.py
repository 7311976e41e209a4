"""The pods that are on nodes, counted by topology domain for the terms that ask about them.

No rule walks through all pods. The first time that a term is judged, the pods that match it are counted by domain, and
`add` and `remove` keep those counts right from then on. So the next replica with the same term costs next to nothing.
To find what a pod may concern, counts and terms are filed under a label that every matching pod must have.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from provisioner.diagnose.scheduler.nodes.index import Nodes
from provisioner.diagnose.scheduler.nodes.node_set import Levels, NodeSet
from provisioner.diagnose.scheduler.pods.counts import DomainCounts, DomainPods
from provisioner.diagnose.state.cluster_state import ClusterState, Key, key_of
from provisioner.kube.api.pods import Pod, PodAffinity, PodTerm
from provisioner.kube.api.selectors import Selector, all_hold, expressions_of, narrowed
from provisioner.kube.api.types import Expression

Label = tuple[str, str]
Expressions = tuple[Expression, ...] | None  # None matches nothing, as a selector that is left out does.
_NO_TERMS = PodAffinity()


class PodFilter(NamedTuple):
    """Which pods a term is about."""

    labels: Expressions
    namespaces: tuple[str, ...]
    namespace_labels: Expressions = None
    counts_terminating: bool = True


class ForeignTerm(NamedTuple):
    """A term that pods on nodes have about other pods. The weight is None for required anti-affinity."""

    about: PodFilter
    topology_key: str
    weight: int | None


def expressions_or_none(selector: Selector | None) -> Expressions:
    return None if selector is None else expressions_of(selector)


def term_selector(term: PodTerm, owner: Pod) -> Selector | None:
    """The API server fills in matchLabelKeys once, when it stores the pod and gives it a UID."""
    if owner.metadata.uid or not (term.match_label_keys or term.mismatch_label_keys):
        return term.label_selector
    return narrowed(term.label_selector, owner.metadata.labels, term.match_label_keys, term.mismatch_label_keys)


def filter_of(term: PodTerm, owner: Pod) -> PodFilter:
    names_none = not term.namespaces and term.namespace_selector is None
    namespaces = (owner.metadata.namespace,) if names_none else term.namespaces
    labels = expressions_or_none(term_selector(term, owner))
    return PodFilter(labels, namespaces, expressions_or_none(term.namespace_selector))


def preferred_terms(pod: Pod) -> Iterator[tuple[PodTerm, int]]:
    """Each with its weight, which is negative for anti-affinity."""
    for weighted in pod.spec.affinity.pod_affinity.preferred:
        yield weighted.pod_affinity_term, weighted.weight
    for weighted in pod.spec.affinity.pod_anti_affinity.preferred:
        yield weighted.pod_affinity_term, -weighted.weight


def _terms_about_others(pod: Pod) -> Iterator[ForeignTerm]:
    affinity = pod.spec.affinity
    if affinity.pod_affinity == affinity.pod_anti_affinity == _NO_TERMS:
        return
    for term in affinity.pod_anti_affinity.required:
        yield ForeignTerm(filter_of(term, pod), term.topology_key, None)
    # The scheduler lets a pod's required affinity draw other pods with the weight 1.
    for term in affinity.pod_affinity.required:
        yield ForeignTerm(filter_of(term, pod), term.topology_key, 1)
    for term, weight in preferred_terms(pod):
        yield ForeignTerm(filter_of(term, pod), term.topology_key, weight)


class PodIndex:
    def __init__(self, state: ClusterState, nodes: Nodes) -> None:
        self._state = state
        self._nodes = nodes
        self.pods: dict[Key, Pod] = {}
        self.users: dict[Key, dict[Key, Pod]] = defaultdict(dict)  # By claim.
        self._load: Levels | None = None
        self._pods_on: Counter[str] = Counter()
        self._by_label: dict[Label, list[Key]] = defaultdict(list)  # Also of pods that were removed or replaced since.
        self._passing: dict[tuple[tuple[PodFilter, ...], str], DomainPods] = {}
        self._counts: dict[tuple[PodFilter, str, NodeSet], DomainCounts] = {}
        self._counted_by_node: dict[PodFilter, Levels] = {}  # Until a pod comes or goes.
        # These two are filed under labels, or under None if any pod may match.
        self._watching: dict[Label | None, list[tuple[tuple[PodFilter, ...], DomainCounts]]] = defaultdict(list)
        self._foreign_terms: dict[Label | None, list[ForeignTerm]] = defaultdict(list)
        # Most terms never concern a pod in question, so their owners are counted by domain only once one does.
        self._owners: dict[ForeignTerm, list[Pod]] = {}
        self._owner_counts: dict[ForeignTerm, DomainPods] = {}
        self._file_all()

    @property
    def load(self) -> Levels:
        """For each node, the number of its pods."""
        if self._load is None:
            self._load = Levels({})
            for node in self._nodes.all:
                self._load.put(self._nodes.only(node), self._pods_on[node])
        return self._load

    def add(self, pod: Pod) -> None:
        if self._is_on_a_node(pod):
            key = key_of(pod)
            self.pods[key] = pod
            for label in pod.metadata.labels.items():
                self._by_label[label].append(key)
            for name in pod.claim_names:
                self.users[pod.metadata.namespace, name][key] = pod
            self._count(pod, present=True)

    def remove(self, key: Key) -> None:
        if pod := self.pods.pop(key, None):
            for name in set(pod.claim_names):
                del self.users[pod.metadata.namespace, name][key]
            self._count(pod, present=False)

    def passing(self, filters: tuple[PodFilter, ...], key: str) -> DomainPods:
        """The pods that pass all the filters."""
        if (filters, key) not in self._passing:
            found = self._passing[filters, key] = DomainPods(self._nodes, key)
            for pod in self._pods_that_pass(filters):
                found.update(pod, present=True)
            self._watch(filters, found)
        return self._passing[filters, key]

    def counts(self, wanted: PodFilter, key: str, eligible: NodeSet) -> DomainCounts:
        """Pods that may go to different nodes can ask about the same pods, which are then looked up only once."""
        if (wanted, key, eligible) not in self._counts:
            counts = self._counts[wanted, key, eligible] = DomainCounts(self._nodes, key, eligible)
            counts.start_with(self._by_node(wanted))
            self._watch((wanted,), counts)
        return self._counts[wanted, key, eligible]

    def matching(self, term: PodTerm, owner: Pod) -> DomainPods:
        """The pods that a term of `owner` is about."""
        return self.passing((filter_of(term, owner),), term.topology_key)

    def terms_about(self, pod: Pod) -> Iterator[tuple[ForeignTerm, DomainPods]]:
        """Other pods' terms that match this pod, each with the pods that have it."""
        for label in (None, *pod.metadata.labels.items()):
            for term in self._foreign_terms.get(label, ()):
                if self.passes(pod, term.about):
                    yield term, self._counted_owners(term)

    def passes(self, pod: Pod, wanted: PodFilter) -> bool:
        meta = pod.metadata
        if meta.deletion_timestamp and not wanted.counts_terminating:
            return False
        in_scope = meta.namespace in wanted.namespaces or _selects(
            wanted.namespace_labels, self._state.namespace_labels(meta.namespace)
        )
        return in_scope and _selects(wanted.labels, meta.labels)

    def _is_on_a_node(self, pod: Pod) -> bool:
        return pod.spec.node_name in self._state.nodes and not pod.finished

    def _file_all(self) -> None:
        """What `add` would do for each pod, but with the terms that a workload's pods share worked out once."""
        self.pods = {key: pod for key, pod in self._state.pods.items() if self._is_on_a_node(pod)}
        alike: dict[tuple[int, str], list[Pod]] = defaultdict(list)
        for key, pod in self.pods.items():
            meta = pod.metadata
            for label in meta.labels.items():
                self._by_label[label].append(key)
            # The terms of a pod that is not stored yet may depend on its labels.
            alike[id(pod.spec.affinity if meta.uid else pod), meta.namespace].append(pod)
        self._pods_on.update(pod.spec.node_name for pod in self.pods.values())
        for pod in filter(self._is_on_a_node, self._state.pods_with_claims()):
            for name in pod.claim_names:
                self.users[pod.metadata.namespace, name][key_of(pod)] = pod
        for owners in alike.values():
            for term in _terms_about_others(owners[0]):
                self._owners_of(term).extend(owners)

    def _filed_under(self, wanted: PodFilter) -> list[Label | None]:
        """Labels of which a pod that passes has exactly one: of the choices, those that the fewest pods have."""
        if wanted.labels is None:
            return []
        choices = [{(one.key, value) for value in one.values} for one in wanted.labels if one.operator == "In"]
        if not choices:
            return [None]
        return list(min(choices, key=lambda labels: sum(len(self._by_label[label]) for label in labels)))

    def _watch(self, filters: tuple[PodFilter, ...], counts: DomainCounts) -> None:
        for label in self._filed_under(filters[0]):
            self._watching[label].append((filters, counts))

    def _pods_that_pass(self, filters: tuple[PodFilter, ...]) -> Iterator[Pod]:
        labels = self._filed_under(filters[0])
        keys = (key for label in labels for key in (self.pods if label is None else self._by_label[label]))
        for pod in filter(None, map(self.pods.get, dict.fromkeys(keys))):
            if all(self.passes(pod, one) for one in filters):
                yield pod

    def _by_node(self, wanted: PodFilter) -> Levels:
        """For each node that has any, the number of pods that pass."""
        if wanted not in self._counted_by_node:
            levels = self._counted_by_node[wanted] = Levels({})
            for node, count in Counter(pod.spec.node_name for pod in self._pods_that_pass((wanted,))).items():
                levels.put(self._nodes.only(node), count)
        return self._counted_by_node[wanted]

    def _count(self, pod: Pod, *, present: bool) -> None:
        self._counted_by_node.clear()
        node = pod.spec.node_name
        before = self._pods_on[node]
        self._pods_on[node] += 1 if present else -1
        if self._load:
            self._load.move(self._nodes.only(node), before, self._pods_on[node])
        for label in (None, *pod.metadata.labels.items()) if self._watching else ():
            for filters, counts in self._watching.get(label, ()):
                if all(self.passes(pod, one) for one in filters):
                    counts.update(pod, present=present)
        for term in _terms_about_others(pod):
            owners = self._owners_of(term)
            if present:
                owners.append(pod)
            else:
                owners.remove(pod)
            if owner_counts := self._owner_counts.get(term):
                owner_counts.update(pod, present=present)

    def _owners_of(self, term: ForeignTerm) -> list[Pod]:
        owners = self._owners.get(term)
        if owners is None:
            owners = self._owners[term] = []
            for label in self._filed_under(term.about):
                self._foreign_terms[label].append(term)
        return owners

    def _counted_owners(self, term: ForeignTerm) -> DomainPods:
        if term not in self._owner_counts:
            counts = self._owner_counts[term] = DomainPods(self._nodes, term.topology_key)
            for owner in self._owners[term]:
                counts.update(owner, present=True)
        return self._owner_counts[term]


def _selects(expressions: Expressions, labels: dict[str, str]) -> bool:
    return expressions is not None and all_hold(expressions, labels)
