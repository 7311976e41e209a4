"""Times `explain pod`, `explain -A` and `plan` on JSON snapshots of growing size, as `kubectl get -o json` prints them.

Usage: python hack/bench_explain.py [--nodes 1250 2500 5000] [--runs 3] [--keep FOLDER]

For every five nodes, one pod is stuck. `plan` places as many replicas as there are nodes.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import textwrap
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

Object = dict[str, Any]
PODS_PER_NODE = 10
NODES_PER_STUCK_POD = 5
DRIVER, DRIVER_ZONE = "ebs.csi.aws.com", "topology.ebs.csi.aws.com/zone"
ZONE, HOSTNAME = "topology.kubernetes.io/zone", "kubernetes.io/hostname"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
WHEN = "2025-06-01T12:00:00Z"


def stored(version: str, kind: str, name: str, metadata: Object, **fields: Any) -> Object:
    uid = str(uuid.uuid5(uuid.NAMESPACE_URL, f"{kind}/{name}"))
    metadata = {"creationTimestamp": WHEN, "name": name, "resourceVersion": "123456789", "uid": uid, **metadata}
    return {"apiVersion": version, "kind": kind, "metadata": metadata, **fields}


def node_name(number: int) -> str:
    return f"ip-10-0-{number // 250}-{number % 250}.ec2.internal"


def zone_of(number: int) -> str:
    return f"us-east-1{'abc'[number % 3]}"


def conditions(*types: str) -> list[Object]:
    return [{"lastProbeTime": None, "lastTransitionTime": WHEN, "status": "True", "type": one} for one in types]


def node(number: int) -> Iterator[Object]:
    name, zone = node_name(number), zone_of(number)
    labels = {HOSTNAME: name, ZONE: zone, DRIVER_ZONE: zone, "kubernetes.io/os": "linux", "pool": f"p{number % 8}"}
    labels |= {f"example.com/fact-{n}": f"value-{(number + n) % 5}" for n in range(10)}
    resources = {"cpu": "16", "ephemeral-storage": "104845292Ki", "memory": "64Gi", "pods": "110"}
    images = [{"names": [f"example.com/i{n}@sha256:{n:064}", f"example.com/i{n}:1"], "sizeBytes": n} for n in range(20)]
    status = {"allocatable": resources, "capacity": resources, "conditions": conditions("Ready"), "images": images}
    taints = [{"effect": "NoSchedule", "key": "gpu", "value": "true"}] if number % 20 == 7 else []
    spec = {"taints": taints, "unschedulable": number % 100 == 9}
    yield stored("v1", "Node", name, {"labels": labels}, spec=spec, status=status)
    drivers = [
        {"name": DRIVER, "nodeID": f"i-{number:017x}", "topologyKeys": [DRIVER_ZONE], "allocatable": {"count": 25}}
    ]
    yield stored("storage.k8s.io/v1", "CSINode", name, {}, spec={"drivers": drivers})


def term(app: str, key: str) -> Object:
    return {"labelSelector": {"matchLabels": {"app": app}}, "topologyKey": key}


def pod(name: str, namespace: str, app: str, claims: list[str], **spec: Any) -> Object:
    mounts = [{"mountPath": "/var/run/secrets/kubernetes.io/serviceaccount", "name": "token", "readOnly": True}]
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
    volumes: list[Object] = [{"name": "token", "projected": {"defaultMode": 420, "sources": sources}}]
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
            "PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady", "PodScheduled"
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


def spread(app: str) -> list[Object]:
    return [{"maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule", **term(app, ZONE)}]


def stateful_set(replicas: int) -> Object:
    """Each replica has a new volume, a spread over zones, and a preference for a node of its own."""
    apart = {"podAntiAffinity": {PREFERRED: [{"weight": 100, "podAffinityTerm": term("new", HOSTNAME)}]}}
    template = {
        "metadata": {"labels": {"app": "new"}},
        "spec": {"affinity": apart, "topologySpreadConstraints": spread("new")},
    }
    claims = [{"metadata": {"name": "data"}, "spec": new_claim("gp3")}]
    spec = {"replicas": replicas, "template": template, "volumeClaimTemplates": claims}
    return {"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"name": "new"}, "spec": spec}


def cluster(nodes: int) -> Iterator[Object]:
    """Half of the pods have anti-affinity and a tenth a volume."""
    mode = "WaitForFirstConsumer"
    yield stored("storage.k8s.io/v1", "StorageClass", "gp3", {}, provisioner=DRIVER, volumeBindingMode=mode)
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


def write(path: Path, nodes: int) -> None:
    with path.open("w") as file:
        file.write('{\n    "apiVersion": "v1",\n    "items": [\n')
        for number, obj in enumerate(cluster(nodes)):
            file.write((",\n" if number else "") + textwrap.indent(json.dumps(obj, indent=4, sort_keys=True), " " * 8))
        file.write('\n    ],\n    "kind": "List"\n}\n')


class Command(NamedTuple):
    """A run counts only if it ends with this status and prints these words."""

    title: str
    arguments: list[str]
    status: int
    words: str


def commands(folder: Path, nodes: int) -> list[Command]:
    manifest = folder / f"manifest-{nodes}.json"
    manifest.write_text(json.dumps(stateful_set(nodes)))
    stuck_objects = 2 * (nodes // NODES_PER_STUCK_POD)  # Each stuck pod has a Pending claim.
    return [
        Command("explain pod", ["explain", "pod/stuck-0"], 1, "No node can take it"),
        Command("explain -A", ["explain", "-A"], 1, f"{stuck_objects:,} are stuck"),
        Command("plan", ["plan", "-f", str(manifest)], 0, f"{nodes:,} of {nodes:,} pods can be placed"),
    ]


def timed(command: Command, snapshot: Path) -> tuple[float, float, float]:
    """Wall seconds, CPU seconds and peak MiB of the whole command, from its start to its end."""
    words = [sys.executable, "-m", "provisioner", *command.arguments, "-f", str(snapshot)]
    began = time.monotonic()
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as child:
        said = child.stdout.read() if child.stdout else ""
        _, status, usage = os.wait4(child.pid, 0)
    if os.waitstatus_to_exitcode(status) != command.status or command.words not in said:
        sys.exit(f"{command.title} did not say {command.words!r}:\n{said}")
    peak = usage.ru_maxrss / (1 << 20 if sys.platform == "darwin" else 1 << 10)
    return time.monotonic() - began, usage.ru_utime + usage.ru_stime, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", default=[1250, 2500, 5000])
    parser.add_argument("--runs", type=int, default=3, help="The median is shown.")
    parser.add_argument("--keep", type=Path, help="A folder in which to keep the snapshots for the next time.")
    args = parser.parse_args()
    print("| Command | Nodes | Running pods | JSON | Wall | CPU | Peak memory |\n|---|--:|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for nodes in args.nodes:
            snapshot = folder / f"snapshot-{nodes}.json"
            if not snapshot.exists():
                write(snapshot, nodes)
            size = f"{nodes:,} | {nodes * PODS_PER_NODE:,} | {snapshot.stat().st_size >> 20} MiB"
            for command in commands(folder, nodes):
                runs = [timed(command, snapshot) for _ in range(args.runs)]
                wall, cpu, peak = map(statistics.median, zip(*runs, strict=True))
                print(f"| `{command.title}` | {size} | {wall:.1f} s | {cpu:.1f} s | {peak:,.0f} MiB |", flush=True)


if __name__ == "__main__":
    main()
