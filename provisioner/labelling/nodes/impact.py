"""What new node labels break. The scheduler checks a pod only when it places it, so nobody else notices. No I/O."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from provisioner.kube.api.pods import Pod, PodTerm
from provisioner.kube.api.selectors import keys_of, matches, volume_admits
from provisioner.kube.api.types import Meta, Object, Reference, Volume
from provisioner.labelling.nodes.labels import Machine, Relabel
from provisioner.topology.segments import short_list


def _key(pod: Pod) -> str:
    return f"{pod.metadata.namespace}/{pod.metadata.name}"


def _anti_affinity(pod: Pod) -> Iterator[tuple[str, PodTerm]]:
    """The API server has already merged matchLabelKeys into each term's selector."""
    terms = pod.spec.affinity.pod_anti_affinity
    for term in terms.required:
        yield "required", term
    for weighted in terms.preferred:
        yield "preferred", weighted.pod_affinity_term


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
        keys = {key for key, _ in entered}
        spaces = {each.metadata.name: each.metadata for each in namespaces}
        neighbours: dict[tuple[str, str], list[Pod]] = defaultdict(list)
        for pod in pods:
            for key in keys:
                if (domain := (key, self._after.get(pod.spec.node_name, {}).get(key, ""))) in entered:
                    neighbours[domain].append(pod)
        for (key, value), together in sorted(neighbours.items()):
            for pod in together:
                for strength, term in _anti_affinity(pod):
                    if term.topology_key == key and (others := self._newly_near(pod, term, together, spaces)):
                        meta = pod.metadata
                        yield Broken(
                            Reference("v1", "Pod", meta.namespace, meta.name, meta.uid),
                            "AntiAffinityBroken",
                            f"The {strength} anti-affinity of pod {_key(pod)} on node {pod.spec.node_name} is broken: "
                            f"it shares {key}={value} with {short_list(others)}. "
                            "Move a node back, or delete either pod.",
                        )

    def _newly_near(self, pod: Pod, term: PodTerm, together: Sequence[Pod], spaces: Mapping[str, Meta]) -> list[str]:
        def was_near(other: Pod) -> bool:
            mine, theirs = (self._before[each.spec.node_name].get(term.topology_key) for each in (pod, other))
            return other.spec.node_name == pod.spec.node_name or (mine is not None and mine == theirs)

        def in_scope(namespace: str) -> bool:
            if term.namespace_selector is None:
                return namespace in (term.namespaces or (pod.metadata.namespace,))
            return namespace in term.namespaces or matches(
                term.namespace_selector, spaces.get(namespace, Meta()).labels
            )

        return [
            f"{_key(other)} on node {other.spec.node_name}"
            for other in together
            if matches(term.label_selector, other.metadata.labels)
            and in_scope(other.metadata.namespace)
            and not was_near(other)
        ]

    def broken_volumes(self, volumes: Sequence[Volume], pods: Sequence[Pod]) -> Iterator[Broken]:
        """A PV is broken if it loses the node of a pod that uses it, or its last node."""
        users: dict[tuple[str, str], list[Pod]] = defaultdict(list)
        for pod in pods:
            for name in pod.claim_names:
                users[pod.metadata.namespace, name].append(pod)
        keys = {key for change in self._changes for key in change.labels}
        for volume in volumes:
            required = volume.spec.node_affinity.required if volume.spec.node_affinity else None
            if keys.isdisjoint(keys_of(required)):
                continue
            lost = [
                change.node
                for change in self._changes
                if volume_admits(required, change.before.labels) and not volume_admits(required, change.after.labels)
            ]
            claim = volume.spec.claim_ref
            using = users.get((claim.namespace, claim.name), []) if claim else []
            if stranded := [_key(pod) for pod in using if pod.spec.node_name in lost]:
                effect = f"where pod {short_list(stranded)} uses it"
            elif lost and not any(volume_admits(required, labels) for labels in self._after.values()):
                effect = "nor any other"
            else:
                continue
            yield Broken(
                Reference("v1", "PersistentVolume", "", volume.metadata.name, volume.metadata.uid),
                "NodeAffinityBroken",
                f"The node affinity of PV {volume.metadata.name} is broken: it no longer admits node "
                f"{short_list(lost)}, {effect}. "
                "Move the node back. If its disk has moved too, first set the PV's reclaim policy to Retain. Only then "
                "replace it with a PV for the new place that keeps Retain and names the same claim in its claimRef.",
            )
