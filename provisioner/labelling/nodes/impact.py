"""What new node labels break. The scheduler checks a pod only when it places it, so nobody else notices. No I/O."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec import field

from provisioner.kube.api.selectors import expression_holds, selects
from provisioner.kube.api.types import Expression, Meta, Object, Reference, Slim, Volume
from provisioner.labelling.nodes.labels import Machine, Relabel
from provisioner.topology.segments import some


class _Selector(Slim, frozen=True):
    match_labels: dict[str, str] = field(default_factory=dict)
    match_expressions: tuple[Expression, ...] = ()

    def matches(self, labels: Mapping[str, str]) -> bool:
        return self.match_labels.items() <= labels.items() and all(
            expression_holds(expression, labels) for expression in self.match_expressions
        )


class _Term(Slim, frozen=True):
    """The API server has already merged matchLabelKeys into the selector."""

    topology_key: str = ""
    label_selector: _Selector | None = None
    namespaces: tuple[str, ...] = ()
    namespace_selector: _Selector | None = None


class _Weighted(Slim, frozen=True):
    pod_affinity_term: _Term = _Term()


class _Terms(Slim, frozen=True):
    required_during_scheduling_ignored_during_execution: tuple[_Term, ...] = ()
    preferred_during_scheduling_ignored_during_execution: tuple[_Weighted, ...] = ()


class _Affinity(Slim, frozen=True):
    pod_anti_affinity: _Terms = _Terms()


class _ClaimSource(Slim, frozen=True):
    claim_name: str = ""


class _PodVolume(Slim, frozen=True):
    name: str = ""
    persistent_volume_claim: _ClaimSource | None = None
    ephemeral: Slim | None = None


class _PodSpec(Slim, frozen=True):
    node_name: str = ""
    affinity: _Affinity = _Affinity()
    volumes: tuple[_PodVolume, ...] = ()


class _PodMeta(Slim, frozen=True):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    labels: dict[str, str] = field(default_factory=dict)


class Pod(Slim, frozen=True):
    metadata: _PodMeta = _PodMeta()
    spec: _PodSpec = _PodSpec()

    @property
    def key(self) -> str:
        return f"{self.metadata.namespace}/{self.metadata.name}"

    def anti_affinity(self) -> Iterator[tuple[str, _Term]]:
        terms = self.spec.affinity.pod_anti_affinity
        for term in terms.required_during_scheduling_ignored_during_execution:
            yield "required", term
        for weighted in terms.preferred_during_scheduling_ignored_during_execution:
            yield "preferred", weighted.pod_affinity_term

    def claims(self) -> Iterator[str]:
        for volume in self.spec.volumes:
            if volume.persistent_volume_claim:
                yield volume.persistent_volume_claim.claim_name
            elif volume.ephemeral is not None:
                yield f"{self.metadata.name}-{volume.name}"


class Broken(NamedTuple):
    about: Reference
    reason: str
    message: str


class Move:
    """All of one pass's changes at once: two nodes that swap hosts never share one."""

    def __init__(self, nodes: Mapping[str, Machine], changes: Sequence[Relabel]) -> None:
        self._changes = changes
        self._before = {name: node.labels for name, node in nodes.items()}
        self._after = self._before | {change.node: change.after.labels for change in changes}

    def broken_pods(self, pods: Sequence[Pod], namespaces: Sequence[Object]) -> Iterator[Broken]:
        entered = {(key, value) for change in self._changes for key, value in change.labels.items() if value}
        keys, spaces = {key for key, _ in entered}, {each.metadata.name: each.metadata for each in namespaces}
        neighbours: dict[tuple[str, str], list[Pod]] = defaultdict(list)
        for pod in pods:
            for key in keys:
                if (domain := (key, self._after.get(pod.spec.node_name, {}).get(key, ""))) in entered:
                    neighbours[domain].append(pod)
        for (key, value), together in sorted(neighbours.items()):
            for pod in together:
                for strength, term in pod.anti_affinity():
                    if term.topology_key == key and (others := self._newly_near(pod, term, together, spaces)):
                        meta = pod.metadata
                        yield Broken(
                            Reference("v1", "Pod", meta.namespace, meta.name, meta.uid),
                            "AntiAffinityBroken",
                            f"The {strength} anti-affinity of pod {pod.key} on node {pod.spec.node_name} is broken: "
                            f"it shares {key}={value} with {some(others)}. Move a node back, or delete either pod.",
                        )

    def _newly_near(self, pod: Pod, term: _Term, together: Sequence[Pod], spaces: Mapping[str, Meta]) -> list[str]:
        def was_near(other: Pod) -> bool:
            mine, theirs = (self._before[each.spec.node_name].get(term.topology_key) for each in (pod, other))
            return other.spec.node_name == pod.spec.node_name or (mine is not None and mine == theirs)

        def in_scope(namespace: str) -> bool:
            if term.namespace_selector is None:
                return namespace in (term.namespaces or (pod.metadata.namespace,))
            return namespace in term.namespaces or term.namespace_selector.matches(spaces.get(namespace, Meta()).labels)

        return [
            f"{other.key} on node {other.spec.node_name}"
            for other in together
            if term.label_selector is not None
            and term.label_selector.matches(other.metadata.labels)
            and in_scope(other.metadata.namespace)
            and not was_near(other)
        ]

    def broken_volumes(self, volumes: Sequence[Volume], pods: Sequence[Pod]) -> Iterator[Broken]:
        """A PV is broken if it loses the node of a pod that uses it, or its last node."""
        users: dict[tuple[str, str], list[Pod]] = defaultdict(list)
        for pod in pods:
            for name in pod.claims():
                users[pod.metadata.namespace, name].append(pod)
        keys = {key for change in self._changes for key in change.labels}
        for volume in volumes:
            selector, claim = volume.spec.node_affinity and volume.spec.node_affinity.required, volume.spec.claim_ref
            if not selector or keys.isdisjoint(
                e.key for t in selector.node_selector_terms for e in t.match_expressions
            ):
                continue
            lost = [
                node
                for node, _, _ in self._changes
                if selects(selector, self._before[node], node) and not selects(selector, self._after[node], node)
            ]
            using = users.get((claim.namespace, claim.name), []) if claim else []
            if stranded := [pod.key for pod in using if pod.spec.node_name in lost]:
                effect = f"where pod {some(stranded)} uses it"
            elif lost and not any(selects(selector, labels, node) for node, labels in self._after.items()):
                effect = "nor any other"
            else:
                continue
            yield Broken(
                Reference("v1", "PersistentVolume", "", volume.metadata.name, volume.metadata.uid),
                "NodeAffinityBroken",
                f"The node affinity of PV {volume.metadata.name} is broken: it no longer admits node {some(lost)}, "
                f"{effect}. Move the node back, or re-create the PV for the place where its disk is now.",
            )
