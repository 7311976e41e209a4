"""The pods that are on nodes, counted by topology domain for the terms that ask about them.

No rule walks through all pods. The first time that a term is judged, the pods that match it are counted by domain, and
`add` and `remove` keep those counts right from then on. So the next replica with the same term costs next to nothing.
To find what a pod may concern, counts and terms are filed under a label that every matching pod must have.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

from provisioner.diagnose.scheduler.nodes.index import Nodes
from provisioner.diagnose.scheduler.nodes.node_set import Levels, NodeSet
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


class DomainCounts:
    """Some pods, by the domain that they are in. Only pods on `eligible` nodes count, and only those nodes' domains."""

    def __init__(self, nodes: Nodes, key: str, eligible: NodeSet) -> None:
        self._nodes = nodes
        self._eligible = eligible
        self.key = key
        self.counted = nodes.whole_domains(key, eligible)
        self.levels = Levels({0: self.counted})  # For each node, the number of pods in its domain.
        self.pods: dict[str, list[Pod]] = {}  # By the domain's value. No list is empty.
        self._descriptions: dict[Hashable, str] = {}

    @property
    def occupied(self) -> NodeSet:
        """The nodes in whose domain there is a pod."""
        return self.counted - self.levels.sets.get(0, self._nodes.none)

    def update(self, pod: Pod, *, present: bool) -> None:
        value = self._nodes.labels[pod.spec.node_name].get(self.key)
        if value is None or pod.spec.node_name not in self._eligible:
            return
        pods = self.pods.setdefault(value, [])
        before = len(pods)
        if present:
            pods.append(pod)
        else:
            pods.remove(pod)
        self.levels.move(self._nodes.domains(self.key)[value], before, len(pods))
        if not pods:
            del self.pods[value]
        self._descriptions.clear()

    def described(self, question: Hashable, describe: Callable[[], str]) -> str:
        """Naming pods takes a walk through all of them, which many stuck replicas share while the counts stand."""
        if question not in self._descriptions:
            self._descriptions[question] = describe()
        return self._descriptions[question]


class PodIndex:
    def __init__(self, state: ClusterState, nodes: Nodes) -> None:
        self._state = state
        self._nodes = nodes
        self.pods: dict[Key, Pod] = {}
        self.users: dict[Key, dict[Key, Pod]] = defaultdict(dict)  # By claim.
        self._load: Levels | None = None
        self._pods_on: Counter[str] = Counter()
        self._by_label: dict[Label, dict[Key, Pod]] = defaultdict(dict)
        self._counts: dict[tuple[tuple[PodFilter, ...], str, NodeSet], DomainCounts] = {}
        # These two are filed under labels, or under None if any pod may match.
        self._watching: dict[Label | None, list[tuple[tuple[PodFilter, ...], DomainCounts]]] = defaultdict(list)
        self._foreign_terms: dict[Label | None, list[ForeignTerm]] = defaultdict(list)
        # Most terms never concern a pod in question, so their owners are counted by domain only once one does.
        self._owners: dict[ForeignTerm, list[Pod]] = {}
        self._owner_counts: dict[ForeignTerm, DomainCounts] = {}
        for pod in state.pods.values():
            self.add(pod)

    @property
    def load(self) -> Levels:
        """For each node, the number of its pods."""
        if self._load is None:
            self._load = Levels({})
            for node in self._nodes.all:
                self._load.put(self._nodes.named([node]), self._pods_on[node])
        return self._load

    def add(self, pod: Pod) -> None:
        if pod.spec.node_name in self._state.nodes and not pod.finished:
            key = key_of(pod)
            for table in self._tables_of(pod):
                table[key] = pod
            self._count(pod, present=True)

    def remove(self, key: Key) -> None:
        if pod := self.pods.get(key):
            for table in self._tables_of(pod):
                del table[key]
            self._count(pod, present=False)

    def counts(self, filters: tuple[PodFilter, ...], key: str, eligible: NodeSet) -> DomainCounts:
        """The pods that pass all the filters."""
        if (filters, key, eligible) not in self._counts:
            counts = self._counts[filters, key, eligible] = DomainCounts(self._nodes, key, eligible)
            for label in self._filed_under(filters[0]):
                self._watching[label].append((filters, counts))
                for pod in (self.pods if label is None else self._by_label[label]).values():
                    if all(self.passes(pod, one) for one in filters):
                        counts.update(pod, present=True)
        return self._counts[filters, key, eligible]

    def matching(self, term: PodTerm, owner: Pod) -> DomainCounts:
        """The pods that a term of `owner` is about."""
        return self.counts((filter_of(term, owner),), term.topology_key, self._nodes.all)

    def terms_about(self, pod: Pod) -> Iterator[tuple[ForeignTerm, DomainCounts]]:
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

    def _filed_under(self, wanted: PodFilter) -> list[Label | None]:
        """Labels of which a pod that passes has exactly one: of the choices, those that the fewest pods have."""
        if wanted.labels is None:
            return []
        choices = [{(one.key, value) for value in one.values} for one in wanted.labels if one.operator == "In"]
        if not choices:
            return [None]
        return list(min(choices, key=lambda labels: sum(len(self._by_label[label]) for label in labels)))

    def _tables_of(self, pod: Pod) -> list[dict[Key, Pod]]:
        by_label = [self._by_label[label] for label in pod.metadata.labels.items()]
        by_claim = [self.users[pod.metadata.namespace, name] for name in set(pod.claim_names)]
        return [self.pods, *by_label, *by_claim]

    def _count(self, pod: Pod, *, present: bool) -> None:
        node = pod.spec.node_name
        before = self._pods_on[node]
        self._pods_on[node] += 1 if present else -1
        if self._load:
            self._load.move(self._nodes.named([node]), before, self._pods_on[node])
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

    def _counted_owners(self, term: ForeignTerm) -> DomainCounts:
        if term not in self._owner_counts:
            counts = self._owner_counts[term] = DomainCounts(self._nodes, term.topology_key, self._nodes.all)
            for owner in self._owners[term]:
                counts.update(owner, present=True)
        return self._owner_counts[term]


def _selects(expressions: Expressions, labels: dict[str, str]) -> bool:
    return expressions is not None and all_hold(expressions, labels)
