"""The pods that are on nodes, indexed so that a term looks only at pods that could match it."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from provisioner.diagnose.snapshot.snapshot import Key, Snapshot, key_of
from provisioner.kube.api.pods import Pod, PodTerm
from provisioner.kube.api.selectors import Selector, expressions_of, matches, narrowed

Label = tuple[str, str]
_NO_AFFINITY = Pod().spec.affinity


def term_selector(term: PodTerm, owner: Pod) -> Selector | None:
    """The API server fills in matchLabelKeys once, when it stores the pod and gives it a UID."""
    if owner.metadata.uid or not (term.match_label_keys or term.mismatch_label_keys):
        return term.label_selector
    return narrowed(term.label_selector, owner.metadata.labels, term.match_label_keys, term.mismatch_label_keys)


def _needed(selector: Selector) -> Iterator[list[Label]]:
    """Lists of labels, of each of which a matching pod has one."""
    for expression in expressions_of(selector):
        if expression.operator == "In":
            yield [(expression.key, value) for value in set(expression.values)]


def _shelves(pod: Pod) -> set[Label | None]:
    """Labels, one of which every pod has that this pod's terms are about. None stands for any pod."""
    if pod.spec.affinity is _NO_AFFINITY:
        return set()
    near, far = pod.spec.affinity.pod_affinity, pod.spec.affinity.pod_anti_affinity
    shelves: set[Label | None] = set()
    for term in (*near.required, *far.required, *(one.pod_affinity_term for one in near.preferred + far.preferred)):
        if selector := term.label_selector:
            first = next(iter(selector.match_labels.items()), None)
            shelves.update([first] if first else next(_needed(selector), [None]))
    return shelves


class PodIndex:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self.pods: dict[Key, Pod] = {}
        self.load: Counter[str] = Counter()
        self._by_label: dict[str, dict[str, dict[Key, Pod]]] = {}  # Only the keys that a selector has asked for.
        self._by_interest: dict[Label | None, dict[Key, Pod]] = defaultdict(dict)
        self.users: dict[Key, dict[Key, Pod]] = defaultdict(dict)  # By claim.
        for pod in snapshot.pods.values():
            self.add(pod)

    def add(self, pod: Pod) -> None:
        if pod.spec.node_name in self._snapshot.nodes and not pod.finished:
            key = key_of(pod)
            self.load[pod.spec.node_name] += 1
            for shelf in self._places(pod):
                shelf[key] = pod

    def remove(self, key: Key) -> None:
        if pod := self.pods.get(key):
            self.load[pod.spec.node_name] -= 1
            for shelf in self._places(pod):
                del shelf[key]

    def _places(self, pod: Pod) -> list[dict[Key, Pod]]:
        labels = pod.metadata.labels
        labelled = [by_value[labels[key]] for key, by_value in self._by_label.items() if key in labels]
        claims = {(pod.metadata.namespace, name) for volume in pod.spec.volumes if (name := pod.claim_name(volume))}
        return [
            self.pods,
            *labelled,
            *(self.users[claim] for claim in claims),
            *(self._by_interest[shelf] for shelf in _shelves(pod)),
        ]

    def _having(self, label: str, value: str) -> dict[Key, Pod]:
        if label not in self._by_label:
            by_value = self._by_label[label] = defaultdict(dict)
            for key, pod in self.pods.items():
                if label in pod.metadata.labels:
                    by_value[pod.metadata.labels[label]][key] = pod
        return self._by_label[label].get(value, {})

    def labelled(self, selector: Selector | None, but: Pod | None = None) -> list[Pod]:
        """In any namespace."""
        if selector is None:
            return []
        options = ([self._having(*label) for label in labels] for labels in _needed(selector))
        shelves = min(options, key=lambda shelves: sum(map(len, shelves)), default=[self.pods])
        own = but and key_of(but)
        return [
            pod
            for shelf in shelves
            for key, pod in shelf.items()
            if key != own and matches(selector, pod.metadata.labels)
        ]

    def matching(self, term: PodTerm, owner: Pod) -> list[Pod]:
        """The other pods that a term of `owner` is about."""
        return [pod for pod in self.labelled(term_selector(term, owner), owner) if self._covers(term, owner, pod)]

    def is_about(self, term: PodTerm, owner: Pod, pod: Pod) -> bool:
        return self._covers(term, owner, pod) and matches(term_selector(term, owner), pod.metadata.labels)

    def interested_in(self, pod: Pod) -> list[Pod]:
        """The other pods that may have a term about this one."""
        found: dict[Key, Pod] = {}
        for shelf in (None, *pod.metadata.labels.items()):
            found.update(self._by_interest.get(shelf, {}))
        found.pop(key_of(pod), None)
        return list(found.values())

    def _covers(self, term: PodTerm, owner: Pod, pod: Pod) -> bool:
        namespace = pod.metadata.namespace
        if term.namespace_selector is None:
            return namespace in (term.namespaces or (owner.metadata.namespace,))
        return namespace in term.namespaces or matches(
            term.namespace_selector, self._snapshot.namespace_labels(namespace)
        )
