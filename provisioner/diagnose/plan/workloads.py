"""Expands the files' workloads into the pods and claims that their controllers would make."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from msgspec.structs import replace

from provisioner.diagnose.scheduler.volumes.binding import from_template
from provisioner.diagnose.state.cluster_state import ClusterState, Key, key_of
from provisioner.diagnose.state.kinds import JOBS
from provisioner.diagnose.state.manifests import Workload
from provisioner.errors import UsageError
from provisioner.kube.api.pods import ClaimSource, Pod, PodVolume
from provisioner.kube.api.selectors import matches
from provisioner.kube.api.types import BriefMeta, Claim

MAX_REPLICAS = 5000
_REVISION = "planned"
_PLACED = ("Pod", "PersistentVolumeClaim", "StatefulSet", "Deployment")
# Kinds that the plan can pass over in silence. Any other may be an operator's, which makes pods and claims of its own.
_WITHOUT_PODS = {
    *("APIService", "Certificate", "ConfigMap", "ControllerRevision", "CustomResourceDefinition", "EndpointSlice"),
    *("Endpoints", "Gateway", "HTTPRoute", "HorizontalPodAutoscaler"),
    *("Ingress", "IngressClass", "Issuer"),
    *("MutatingWebhookConfiguration", "NetworkPolicy", "NodePool", "PodDisruptionBudget", "PodMonitor", "PodTemplate"),
    *("PriorityClass", "PrometheusRule", "RuntimeClass", "Secret", "Service", "ServiceAccount"),
    *("ServiceMonitor", "ValidatingWebhookConfiguration", "VolumeSnapshotClass"),
}

Given = tuple[str, Key, Any]  # A kind, a key and the object.


class Expanded(NamedTuple):
    """A pod takes the place of an existing one of its name. `surplus` are existing pods that none replaces."""

    kind: str
    key: Key
    pods: list[Pod]
    surplus: list[Key]
    in_order: bool = False
    surges: bool = False  # Whether an update starts a new pod before it stops an old one.


def to_plan(state: ClusterState) -> list[Given]:
    """The manifests. A dump's objects are the scene, as a live cluster's are, unless no manifest is left to place."""
    placed = (one for one in state.manifests if one.obj and one.kind in (*_PLACED, *JOBS))
    manifests = dict.fromkeys((one.kind, key_of(one.obj)) for one in placed)
    keys = manifests or [(kind, key) for kind, key in state.from_files if kind in _PLACED]
    return [(kind, key, state.tables[kind][key]) for kind, key in keys]


def kinds_left_out(state: ClusterState) -> list[str]:
    """The manifests' kinds that may stand for pods or claims, which the plan does not have."""
    return sorted({one.kind for one in state.manifests if not one.obj or one.kind == "DaemonSet"} - _WITHOUT_PODS)


def replica_claims(workload: Workload, template: Claim) -> Iterator[Claim]:
    """The claims that a StatefulSet would make from this template, if none existed."""
    namespace, stem = key_of(workload)
    start = workload.spec.ordinals.start
    for ordinal in range(start, start + min(workload.spec.replicas, MAX_REPLICAS)):
        yield from_template(template, f"{template.metadata.name}-{stem}-{ordinal}", namespace)


def claims_from(state: ClusterState, workload: Workload, template: Claim) -> list[Claim]:
    """Those that exist, also of replicas that were scaled away. If claims cannot be seen, those that should exist."""
    namespace, stem = key_of(workload)
    if not state.knows("PersistentVolumeClaim", namespace):
        return list(replica_claims(workload, template))
    prefix = f"{template.metadata.name}-{stem}-"
    return [
        claim
        for (other, name), claim in state.claims.items()
        if other == namespace and name.startswith(prefix) and name.removeprefix(prefix).isdecimal()
    ]


def expand(state: ClusterState, given: list[Given]) -> list[Expanded]:
    """In the files' order. The claims of StatefulSets that do not exist yet are added to the state."""
    workloads = [obj for kind, _, obj in given if isinstance(obj, Workload)]
    if (total := sum(workload.spec.replicas for workload in workloads)) > MAX_REPLICAS:
        raise UsageError(f"The files ask for {total:,} replicas; the limit is {MAX_REPLICAS:,}. Plan fewer at a time.")
    owned = _owned(state, {workload.metadata.namespace for workload in workloads})
    found = {
        (kind, key): _stateful_set(state, obj, owned[kind, key])
        if kind == "StatefulSet"
        else _alike(kind, obj, owned[kind, key])
        for kind, key, obj in given
        if isinstance(obj, Workload)
    }
    taken = {key for one in found.values() for key in (*map(key_of, one.pods), *one.surplus)}
    for kind, key, pod in given:
        if kind == "Pod" and key not in taken and _is_new(pod):
            found[kind, key] = Expanded(kind, key, [pod], [])
    return [found[kind, key] for kind, key, _ in given if (kind, key) in found]


def _is_new(pod: Pod) -> bool:
    """A pod that a cluster has already placed is part of the scene, and not of the plan."""
    return not pod.finished and not (pod.spec.node_name and (pod.metadata.uid or pod.status.phase))


def _owned(state: ClusterState, namespaces: set[str]) -> dict[tuple[str, Key], list[Pod]]:
    """A ReplicaSet is named after its Deployment, with a hash."""
    found = defaultdict(list)
    for namespace, name in sorted(key for key in state.pods if key[0] in namespaces):
        pod = state.pods[namespace, name]
        for owner in () if pod.finished else pod.metadata.owner_references:
            if owner.kind == "ReplicaSet":
                found["Deployment", (namespace, owner.name.rpartition("-")[0])].append(pod)
            else:
                found[owner.kind, (namespace, owner.name)].append(pod)
    return found


def _stateful_set(state: ClusterState, workload: Workload, existing: list[Pod]) -> Expanded:
    spec = workload.spec
    namespace, stem = key_of(workload)
    pods = []
    for ordinal in range(spec.ordinals.start, spec.ordinals.start + spec.replicas):
        name = f"{stem}-{ordinal}"
        volumes = {}
        for template in spec.volume_claim_templates:
            claim = from_template(template, f"{template.metadata.name}-{name}", namespace)
            state.claims.setdefault(key_of(claim), claim)
            volumes[template.metadata.name] = PodVolume(template.metadata.name, ClaimSource(claim.metadata.name))
        others = (volume for volume in spec.template.spec.volumes if volume.name not in volumes)
        labels = spec.template.metadata.labels | {
            "statefulset.kubernetes.io/pod-name": name,
            "apps.kubernetes.io/pod-index": str(ordinal),
            "controller-revision-hash": _REVISION,
        }
        meta = BriefMeta(name=name, namespace=namespace, labels=labels)
        pods.append(Pod(meta, replace(spec.template.spec, volumes=(*volumes.values(), *others))))
    surplus = sorted(set(map(key_of, existing)) - set(map(key_of, pods)))
    return Expanded(
        "StatefulSet", key_of(workload), pods, surplus, in_order=spec.pod_management_policy == "OrderedReady"
    )


def _alike(kind: str, workload: Workload, owned: list[Pod]) -> Expanded:
    """A Deployment's pods, or the one that stands for a Job or a CronJob."""
    spec = workload.spec
    namespace, stem = key_of(workload)
    existing = [pod for pod in owned if spec.selector is None or matches(spec.selector, pod.metadata.labels)]
    names = [pod.metadata.name for pod in sorted(existing, key=lambda pod: not pod.spec.node_name)]
    # No real pod can have a # in its name.
    names += [f"{stem}#{number + 1}" for number in range(len(names), spec.replicas)]
    labels = spec.template.metadata.labels | {"pod-template-hash": _REVISION}
    pods = [Pod(BriefMeta(name=name, namespace=namespace, labels=labels), spec.template.spec) for name in names]
    surplus = [key_of(pod) for pod in pods[spec.replicas :]]
    surges = kind == "Deployment" and spec.strategy.type == "RollingUpdate"
    return Expanded(kind, key_of(workload), pods[: spec.replicas], surplus, surges=surges)
