"""Builders of Kubernetes objects for a cluster with no kubelets. Extra keywords are fields, spelled as in the API."""

from collections.abc import Mapping, Sequence
from typing import Any

Object = dict[str, Any]

APPS = "apps"
CSI = "csi"
DRIVER = "mock.csi.example.com"
DRIVER_ZONE = "topology.mock.csi.example.com/zone"
ZONE = "topology.kubernetes.io/zone"
HOSTNAME = "kubernetes.io/hostname"
SELECTED_NODE = "volume.kubernetes.io/selected-node"
PROVISIONER = "volume.kubernetes.io/storage-provisioner"


def named(
    kind: str, name: str, namespace: str | None = None, *, metadata: Object | None = None, **fields: Any
) -> Object:
    place = {"namespace": namespace} if namespace else {}
    return {"kind": kind, "metadata": {"name": name, **place, **(metadata or {})}, **fields}


def node(
    name: str, labels: Mapping[str, str], keys: Sequence[str] | None, driver: str = DRIVER, **spec: Any
) -> list[Object]:
    """A Ready node, and the CSINode that registers the driver with these topology keys. No CSINode if they are None."""
    resources = {"cpu": "32", "memory": "128Gi", "pods": "250"}
    status = {"capacity": resources, "allocatable": resources, "conditions": [{"type": "Ready", "status": "True"}]}
    machine = named("Node", name, metadata={"labels": {HOSTNAME: name, **labels}}, spec=spec, status=status)
    return [machine] if keys is None else [machine, csi_node(name, keys, driver)]


def csi_node(name: str, keys: Sequence[str], driver: str = DRIVER) -> Object:
    return named("CSINode", name, spec={"drivers": [{"name": driver, "nodeID": name, "topologyKeys": list(keys)}]})


def zonal_nodes(zones: Sequence[str], per_zone: int = 1, key: str = DRIVER_ZONE, driver: str = DRIVER) -> list[Object]:
    """Nodes `<zone>-1`, `<zone>-2`, … on which the driver's key and the standard label both name the zone."""
    return [
        obj
        for zone in zones
        for number in range(1, per_zone + 1)
        for obj in node(f"{zone}-{number}", {ZONE: zone, key: zone}, [key], driver)
    ]


def storage_class(
    name: str,
    driver: str = DRIVER,
    *,
    immediate: bool = False,
    allowed: Sequence[Mapping[str, Sequence[str]]] = (),
    **fields: Any,
) -> Object:
    """WaitForFirstConsumer, unless `immediate`. Each of `allowed` is one term of allowedTopologies."""
    terms = [[{"key": key, "values": list(values)} for key, values in term.items()] for term in allowed]
    if terms:
        fields["allowedTopologies"] = [{"matchLabelExpressions": term} for term in terms]
    mode = "Immediate" if immediate else "WaitForFirstConsumer"
    return named("StorageClass", name, provisioner=driver, volumeBindingMode=mode, **fields)


def claim(
    name: str,
    class_name: str,
    *,
    size: str = "1Gi",
    node: str | None = None,
    driver: str | None = None,
    namespace: str = APPS,
    metadata: Object | None = None,
    **spec: Any,
) -> Object:
    """A claim as a user writes it. `node` and `driver` add what the scheduler and the PV controller would."""
    metadata = metadata or {}
    added = {key: value for key, value in ((SELECTED_NODE, node), (PROVISIONER, driver)) if value}
    metadata = {**metadata, "annotations": added | metadata.get("annotations", {})}
    spec = {
        "storageClassName": class_name,
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": size}},
        **spec,
    }
    return named("PersistentVolumeClaim", name, namespace, metadata=metadata, spec=spec)


def pod(
    name: str,
    claims: Sequence[str] = (),
    *,
    labels: Mapping[str, str] | None = None,
    namespace: str = APPS,
    **spec: Any,
) -> Object:
    """A pod that mounts these claims. It has no grace period, since no kubelet would ever confirm its end."""
    volumes = [{"name": f"v{i}", "persistentVolumeClaim": {"claimName": each}} for i, each in enumerate(claims)]
    mounts = [{"name": f"v{i}", "mountPath": f"/data/{i}"} for i in range(len(claims))]
    container = {"name": "main", "image": "busybox", "volumeMounts": mounts}
    spec = {"containers": [container], "volumes": volumes, "terminationGracePeriodSeconds": 0, **spec}
    return named("Pod", name, namespace, metadata={"labels": dict(labels or {})}, spec=spec)


def apart(labels: Mapping[str, str], key: str = ZONE) -> Object:
    """A pod's `affinity` that keeps it out of every zone (or other domain) that holds a pod with these labels."""
    term = {"labelSelector": {"matchLabels": dict(labels)}, "topologyKey": key}
    return {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}


def stateful_set(name: str, class_name: str, replicas: int, *, size: str = "1Gi", **pod_spec: Any) -> Object:
    """Pods labelled `app=<name>`, with claims `data-<name>-<n>`. They start together, as none ever becomes Ready."""
    labels = {"app": name}
    spec = {
        "replicas": replicas,
        "podManagementPolicy": "Parallel",
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": pod(name, **pod_spec)["spec"]},
        "volumeClaimTemplates": [{"metadata": {"name": "data"}, "spec": claim("data", class_name, size=size)["spec"]}],
    }
    return named("StatefulSet", name, APPS, spec=spec)


def affinity(pv: Object) -> list[dict[str, list[str]]]:
    """Where a PV's node affinity says that it is: a list of alternatives, each `{key: [values]}`, without guards."""
    terms = pv["spec"].get("nodeAffinity", {}).get("required", {}).get("nodeSelectorTerms", [])
    return [
        {each["key"]: each["values"] for each in term["matchExpressions"] if each["operator"] == "In"} for term in terms
    ]
