"""Dumps of large clusters, as `kubectl get -o json` prints them, for the read-only commands."""

import codecs
import uuid
import zlib
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import msgspec

from provisioner.devcluster.objects import HOSTNAME, ZONE, Object

PODS_PER_NODE = 10
NODES_PER_STUCK_POD = 5
DRIVER, DRIVER_ZONE = "ebs.csi.aws.com", "topology.ebs.csi.aws.com/zone"
ZONES = ("us-east-1a", "us-east-1b", "us-east-1c")
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
LOCAL_DRIVER, LOCAL_KEY = "local.example.com", "local.example.com/node"
WHEN = "2025-06-01T12:00:00Z"
_NOT_IN_LEAN_DUMPS = {
    *("annotations", "creationTimestamp", "resourceVersion", "ownerReferences", "images"),
    *("containers", "dnsPolicy", "tolerations", "containerStatuses", "podIPs"),
}


def stored(version: str, kind: str, name: str, metadata: Object, **fields: Any) -> Object:
    uid = str(uuid.uuid5(uuid.NAMESPACE_URL, f"{kind}/{name}"))
    metadata = {"creationTimestamp": WHEN, "name": name, "resourceVersion": "123456789", "uid": uid, **metadata}
    return {"apiVersion": version, "kind": kind, "metadata": metadata, **fields}


def node_name(number: int) -> str:
    return f"ip-10-0-{number // 250}-{number % 250}.ec2.internal"


def zone_of(number: int) -> str:
    return ZONES[number % len(ZONES)]


def conditions(name: str, *types: str) -> list[Object]:
    """As in a real cluster, each object has times of its own."""
    first = datetime(2025, 6, 1, 12, tzinfo=UTC) + timedelta(seconds=zlib.crc32(name.encode()) % 1_000_000)
    return [
        {"lastProbeTime": None, "lastTransitionTime": first + timedelta(seconds=number), "status": "True", "type": one}
        for number, one in enumerate(types)
    ]


def node(number: int) -> Iterator[Object]:
    name, zone = node_name(number), zone_of(number)
    labels = {HOSTNAME: name, ZONE: zone, DRIVER_ZONE: zone, "kubernetes.io/os": "linux", "pool": f"p{number % 8}"}
    labels |= {LOCAL_KEY: name} | {f"example.com/fact-{n}": f"value-{(number + n) % 5}" for n in range(10)}
    resources = {"cpu": "16", "ephemeral-storage": "104845292Ki", "memory": "64Gi", "pods": "110"}
    images = [{"names": [f"example.com/i{n}@sha256:{n:064}", f"example.com/i{n}:1"], "sizeBytes": n} for n in range(20)]
    status = {
        "allocatable": resources,
        "capacity": resources,
        "conditions": conditions(name, "Ready"),
        "images": images,
    }
    taints = [{"effect": "NoSchedule", "key": "gpu", "value": "true"}] if number % 20 == 7 else []
    spec = {"taints": taints, "unschedulable": number % 100 == 9}
    yield stored("v1", "Node", name, {"labels": labels}, spec=spec, status=status)
    drivers = [
        {"name": DRIVER, "nodeID": f"i-{number:017x}", "topologyKeys": [DRIVER_ZONE], "allocatable": {"count": 25}},
        {"name": LOCAL_DRIVER, "nodeID": name, "topologyKeys": [LOCAL_KEY]},
    ]
    yield stored("storage.k8s.io/v1", "CSINode", name, {}, spec={"drivers": drivers})


def term(app: str, key: str) -> Object:
    return {"labelSelector": {"matchLabels": {"app": app}}, "topologyKey": key}


def pod(name: str, namespace: str, app: str, claims: list[str], **spec: Any) -> Object:
    token = f"kube-api-access-{zlib.crc32(name.encode()) % 0x100000:05x}"
    mounts = [{"mountPath": "/var/run/secrets/kubernetes.io/serviceaccount", "name": token, "readOnly": True}]
    probe = {"failureThreshold": 3, "httpGet": {"path": "/healthz", "port": 8080}, "periodSeconds": 10}
    container = {
        "env": [{"name": f"SETTING_{n}", "value": f"https://service-{n}.{namespace}.svc:8443"} for n in range(8)],
        "image": f"example.com/{app}:1.2.3",
        "imagePullPolicy": "IfNotPresent",
        "livenessProbe": probe,
        "name": "main",
        "ports": [{"containerPort": 8080, "name": "http", "protocol": "TCP"}],
        "readinessProbe": probe,
        "resources": {"limits": {"memory": "512Mi"}, "requests": {"cpu": "100m", "memory": "256Mi"}},
        "terminationMessagePath": "/dev/termination-log",
        "volumeMounts": mounts,
    }
    sources = [{"serviceAccountToken": {"expirationSeconds": 3607, "path": "token"}}, {"configMap": {"name": "ca"}}]
    volumes: list[Object] = [{"name": token, "projected": {"defaultMode": 420, "sources": sources}}]
    volumes += [{"name": claim, "persistentVolumeClaim": {"claimName": claim}} for claim in claims]
    tolerations = [
        {"effect": "NoExecute", "key": f"node.kubernetes.io/{key}", "operator": "Exists", "tolerationSeconds": 300}
        for key in ("not-ready", "unreachable")
    ]
    metadata = {
        "annotations": {"checksum/config": "0" * 64, "prometheus.io/port": "8080"},
        "labels": {"app": app, "pod-template-hash": "7d9f8b6c54", "team": namespace, "version": "1.2.3"},
        "namespace": namespace,
        "ownerReferences": [{"apiVersion": "apps/v1", "controller": True, "kind": "ReplicaSet", "name": f"{app}-7d"}],
    }
    state = {"containerID": f"containerd://{'a' * 64}", "imageID": f"example.com/{app}@sha256:{'b' * 64}"}
    running = {
        "conditions": conditions(
            name, "PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady", "PodScheduled"
        ),
        "containerStatuses": [{**state, "name": "main", "ready": True, "state": {"running": {"startedAt": WHEN}}}],
        "phase": "Running",
        "podIPs": [{"ip": "10.1.2.3"}],
    }
    spec |= {"containers": [container], "dnsPolicy": "ClusterFirst", "tolerations": tolerations, "volumes": volumes}
    return stored(
        "v1", "Pod", name, metadata, spec=spec, status=running if "nodeName" in spec else {"phase": "Pending"}
    )


def bound(name: str, namespace: str, zone: str) -> Iterator[Object]:
    spec = {"accessModes": ["ReadWriteOnce"], "storageClassName": "gp3"}
    asked = {**spec, "resources": {"requests": {"storage": "10Gi"}}, "volumeName": f"pv-{name}"}
    yield stored("v1", "PersistentVolumeClaim", name, {"namespace": namespace}, spec=asked, status={"phase": "Bound"})
    terms = [{"matchExpressions": [{"key": ZONE, "operator": "In", "values": [zone]}]}]
    given = {
        **spec,
        "capacity": {"storage": "10Gi"},
        "claimRef": {"name": name, "namespace": namespace},
        "csi": {"driver": DRIVER, "volumeHandle": f"vol-{name}"},
        "nodeAffinity": {"required": {"nodeSelectorTerms": terms}},
    }
    yield stored("v1", "PersistentVolume", f"pv-{name}", {}, spec=given, status={"phase": "Bound"})


def pending(name: str, namespace: str, class_name: str) -> Object:
    return stored(
        "v1",
        "PersistentVolumeClaim",
        name,
        {"namespace": namespace},
        spec=new_claim(class_name),
        status={"phase": "Pending"},
    )


def new_claim(class_name: str) -> Object:
    return {
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": "1Gi"}},
        "storageClassName": class_name,
    }


def stuck(number: int) -> Iterator[Object]:
    """A pod with claims of its own, which is stuck for one of four causes. The first meets most kinds of rule."""
    name = f"stuck-{number}"
    data, scratch = f"data-{name}", f"scratch-{name}"
    yield from bound(data, "default", zone_of(number))
    yield pending(scratch, "default", "missing" if number % 4 == 1 else "gp3")
    if number % 4 == 0:
        affinity = {
            "podAffinity": {REQUIRED: [term("db", ZONE)]},
            "podAntiAffinity": {REQUIRED: [term("db", HOSTNAME)]},
        }
        yield pod(name, "default", "db", [data, scratch], affinity=affinity, topologySpreadConstraints=spread("db"))
    elif number % 4 == 2:
        yield pod(name, "default", name, [data, scratch], nodeSelector={ZONE: zone_of(number + 1)})
    else:
        refusal = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "Insufficient cpu."}
        yield pod(name, "default", name, [data, scratch]) | {"status": {"phase": "Pending", "conditions": [refusal]}}


def stuck_in_its_own_way(number: int) -> Iterator[Object]:
    """No two of these have the same rules, or the same cause."""
    name = f"odd-{number}"
    yield from bound(name, "default", zone_of(number))
    rules = {
        "affinity": {"podAntiAffinity": {REQUIRED: [term(name, HOSTNAME), term("db", HOSTNAME)]}},
        "nodeSelector": {HOSTNAME: node_name(number + 1)},
        "topologySpreadConstraints": spread("db"),
    }
    yield pod(name, "default", name, [name], **rules)


def spread(app: str, key: str = ZONE) -> list[Object]:
    return [{"maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule", **term(app, key)}]


def stateful_set(replicas: int, class_name: str = "gp3", **rules: Any) -> Object:
    """Each replica has a new volume. Without `rules`, it has a spread over zones and prefers a node of its own."""
    apart = {"podAntiAffinity": {PREFERRED: [{"weight": 100, "podAffinityTerm": term("new", HOSTNAME)}]}}
    rules = rules or {"affinity": apart, "topologySpreadConstraints": spread("new")}
    template = {
        "metadata": {"labels": {"app": "new"}},
        "spec": {"containers": [{"name": "main", "image": "example.com/new:1"}], **rules},
    }
    claims = [{"metadata": {"name": "data"}, "spec": new_claim(class_name)}]
    selector = {"matchLabels": {"app": "new"}}
    spec = {"replicas": replicas, "selector": selector, "template": template, "volumeClaimTemplates": claims}
    return {"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"name": "new"}, "spec": spec}


def harder_stateful_sets(replicas: int) -> dict[str, Object]:
    """By what makes them harder. Their pods tolerate every taint, so that there is a node for each."""
    anywhere = [{"operator": "Exists"}]
    apart = {"podAntiAffinity": {REQUIRED: [term("new", HOSTNAME)]}}
    spreads = spread("new") + spread("new", HOSTNAME)
    return {
        "required anti-affinity": stateful_set(replicas, tolerations=anywhere, affinity=apart),
        "a spread over nodes": stateful_set(replicas, tolerations=anywhere, topologySpreadConstraints=spreads),
        "a host-local driver": stateful_set(replicas, "local", tolerations=anywhere),
    }


def cluster_with_stuck_pods(nodes: int) -> Iterator[Object]:
    """Half of the pods have anti-affinity and a tenth a volume."""
    mode = "WaitForFirstConsumer"
    yield stored("storage.k8s.io/v1", "StorageClass", "gp3", {}, provisioner=DRIVER, volumeBindingMode=mode)
    yield stored("storage.k8s.io/v1", "StorageClass", "local", {}, provisioner=LOCAL_DRIVER, volumeBindingMode=mode)
    for number in range(nodes):
        yield from node(number)
        for slot in range(PODS_PER_NODE):
            # The first pod of each node is of one large application, which the stuck pod's terms are about.
            namespace, app = (f"team-{number % 50}", f"app-{number // 20}-{slot}") if slot else ("default", "db")
            name, spec = f"{app}-7d-{number}", {"nodeName": node_name(number)}
            apart = {"affinity": {"podAntiAffinity": {REQUIRED: [term(app, HOSTNAME)]}}} if slot % 2 == 0 else {}
            yield pod(name, namespace, app, [] if slot else [name], **spec, **apart)
            yield from () if slot else bound(name, namespace, zone_of(number))
    for number in range(nodes // NODES_PER_STUCK_POD):
        yield from stuck(number)


def other_kinds(nodes: int) -> Iterator[Object]:
    """What else a dump of a whole cluster holds. Some of its text is not ASCII."""
    schema = {f"field{n}": {"description": "Größe des Datenträgers. " * 4, "type": "string"} for n in range(200)}
    for number in range(nodes):
        name, where = f"other-{number}", {"namespace": f"team-{number % 50}"}
        yield stored("v1", "ConfigMap", name, where, data={f"key-{n}": "設定 ✓ 🚀 " * 10 for n in range(10)})
        yield stored("v1", "Secret", name, where, data={"tls.crt": "QUJD" * 500}, type="Opaque")
        template = {"spec": pod(name, where["namespace"], name, [])["spec"]}
        yield stored("apps/v1", "ReplicaSet", name, where, spec={"replicas": 0, "template": template})
        for slot in range(PODS_PER_NODE):
            about = {"apiVersion": "v1", "kind": "Pod", "name": f"app-{number // 20}-{slot}-7d-{number}", **where}
            kind, reason = ("Warning", "Unhealthy") if slot == 1 else ("Normal", "Pulled")
            news = {"type": kind, "reason": reason, "message": f"Container main of „{about['name']}“: {reason}"}
            yield stored("v1", "Event", f"{name}.{slot}", where, involvedObject=about, lastTimestamp=WHEN, **news)
        yield from bound(name, where["namespace"], zone_of(number))
        if number % 50 == 0:
            yield stored("apiextensions.k8s.io/v1", "CustomResourceDefinition", name, {}, spec={"properties": schema})


def lean(obj: Object) -> Object:
    """As a script would write it: with little more than what decides where a pod can go."""
    parts = {name: part for name, part in obj.items() if isinstance(part, dict)}
    kept = {name: {key: part[key] for key in part.keys() - _NOT_IN_LEAN_DUMPS} for name, part in parts.items()}
    if obj["kind"] == "Pod":
        kept["spec"]["volumes"] = [one for one in obj["spec"]["volumes"] if "projected" not in one]
        if "nodeName" in obj["spec"]:
            del kept["status"]["conditions"]
    return obj | kept


def volume_of_the_go_sidecar(number: int, claim: Object) -> Object:
    """Its affinity names the driver's own key."""
    terms = [{"matchExpressions": [{"key": DRIVER_ZONE, "operator": "In", "values": [zone_of(number)]}]}]
    spec = {
        "accessModes": ["ReadWriteOnce"],
        "capacity": {"storage": "1Gi"},
        "claimRef": {key: claim["metadata"][key] for key in ("namespace", "name", "uid")},
        "csi": {"driver": DRIVER, "volumeHandle": f"vol-{number:017x}"},
        "nodeAffinity": {"required": {"nodeSelectorTerms": terms}},
        "persistentVolumeReclaimPolicy": "Delete",
        "storageClassName": "gp3",
        "volumeMode": "Filesystem",
    }
    metadata = {
        "name": claim["spec"]["volumeName"],
        "annotations": {"pv.kubernetes.io/provisioned-by": DRIVER},
        "finalizers": ["kubernetes.io/pv-protection", "external-provisioner.volume.kubernetes.io/finalizer"],
    }
    return {"kind": "PersistentVolume", "metadata": metadata, "spec": spec}


def cluster_of_the_go_sidecar(nodes: int, volumes: int) -> Iterator[Object]:
    yield stored("storage.k8s.io/v1", "StorageClass", "gp3", {}, provisioner=DRIVER)
    for number in range(nodes):
        yield from node(number)
    for number in range(volumes):
        claim = pending(f"data-{number}", "default", "gp3") | {"status": {"phase": "Bound"}}
        name = f"pvc-{claim['metadata']['uid']}"
        claim["spec"] |= {"volumeMode": "Filesystem", "volumeName": name}
        volume = volume_of_the_go_sidecar(number, claim)
        yield claim
        yield stored("v1", "PersistentVolume", name, volume["metadata"], spec=volume["spec"], status=claim["status"])


def _write_indented(path: Path, nodes: int) -> None:
    write(path, cluster_with_stuck_pods(nodes))


def _write_compact(path: Path, nodes: int) -> None:
    write(path, cluster_with_stuck_pods(nodes), compact=True)


def _write_mixed(path: Path, nodes: int) -> None:
    write(path, cluster_with_stuck_pods(nodes), other_kinds(nodes), on_windows=True)


def _write_lean(path: Path, nodes: int) -> None:
    write(path, map(lean, cluster_with_stuck_pods(nodes)), compact=True)


AS_FILES = {
    "compact": _write_compact,
    "with other kinds in a second List, a byte order mark and CRLF": _write_mixed,
    "compact, with lean objects": _write_lean,
}
PIPED = {"as kubectl prints it": _write_indented, "compact": _write_compact}
FORMS = AS_FILES | PIPED


def write(path: Path, *lists: Iterable[Object], compact: bool = False, on_windows: bool = False) -> None:
    """One List after another. A file that was saved on Windows has a byte order mark, and CRLF."""
    with path.open("wb") as file:
        file.write(codecs.BOM_UTF8 if on_windows else b"")
        for objects in lists:
            for piece in _list_of(objects, compact):
                file.write(piece.replace(b"\n", b"\r\n") if on_windows else piece)


def _list_of(objects: Iterable[Object], compact: bool) -> Iterator[bytes]:
    yield b'{\n    "apiVersion": "v1",\n    "items": ['
    for number, obj in enumerate(objects):
        text = msgspec.json.encode(obj, order="sorted")
        if not compact:
            text = (b"\n" + msgspec.json.format(text, indent=4)).replace(b"\n", b"\n" + b" " * 8)
        yield b"," + text if number else text
    yield b'\n    ],\n    "kind": "List"\n}\n'
