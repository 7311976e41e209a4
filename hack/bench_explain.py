"""Times `csi-provisioner explain pod` on JSON snapshots of growing size, as `kubectl get -o json` prints them.

Usage: python hack/bench_explain.py [--nodes 1250 2500 5000] [--runs 3] [--keep FOLDER]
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
from typing import Any

Object = dict[str, Any]
PODS_PER_NODE = 10
DRIVER, DRIVER_ZONE = "ebs.csi.aws.com", "topology.ebs.csi.aws.com/zone"
ZONE, HOSTNAME = "topology.kubernetes.io/zone", "kubernetes.io/hostname"
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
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
    drivers = [{"name": DRIVER, "nodeID": f"i-{number:017x}", "topologyKeys": [DRIVER_ZONE]}]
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


def cluster(nodes: int) -> Iterator[Object]:
    """Half of the pods have anti-affinity and a tenth a volume. The pod `stuck` meets most kinds of rule."""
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
    yield from bound("data", "default", zone_of(0))
    new = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}, "storageClassName": "gp3"}
    yield stored("v1", "PersistentVolumeClaim", "scratch", {"namespace": "default"}, spec=new)
    affinity = {"podAffinity": {REQUIRED: [term("db", ZONE)]}, "podAntiAffinity": {REQUIRED: [term("db", HOSTNAME)]}}
    spread = [{"maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule", **term("db", ZONE)}]
    yield pod("stuck", "default", "db", ["data", "scratch"], affinity=affinity, topologySpreadConstraints=spread)


def write(path: Path, nodes: int) -> None:
    with path.open("w") as file:
        file.write('{\n    "apiVersion": "v1",\n    "items": [\n')
        for number, obj in enumerate(cluster(nodes)):
            file.write((",\n" if number else "") + textwrap.indent(json.dumps(obj, indent=4, sort_keys=True), " " * 8))
        file.write('\n    ],\n    "kind": "List"\n}\n')


def timed(path: Path) -> tuple[float, float, float]:
    """Wall seconds, CPU seconds and peak MiB of the whole command, from its start to its end."""
    command, began = [sys.executable, "-m", "provisioner", "explain", "pod/stuck", "-f", str(path)], time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        said = child.stdout.read() if child.stdout else ""
        _, status, usage = os.wait4(child.pid, 0)
    if os.waitstatus_to_exitcode(status) != 1 or "No node can take it" not in said:
        sys.exit(f"explain did not find the pod stuck:\n{said}")
    peak = usage.ru_maxrss / (1 << 20 if sys.platform == "darwin" else 1 << 10)
    return time.monotonic() - began, usage.ru_utime + usage.ru_stime, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", default=[1250, 2500, 5000])
    parser.add_argument("--runs", type=int, default=3, help="The median is shown.")
    parser.add_argument("--keep", type=Path, help="A folder in which to keep the snapshots for the next time.")
    args = parser.parse_args()
    print("| Nodes | Pods | JSON | Wall | CPU | CPU per 1,000 pods | Peak memory |\n|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for nodes in args.nodes:
            path, pods = (args.keep or Path(scratch)) / f"snapshot-{nodes}.json", nodes * PODS_PER_NODE
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                write(path, nodes)
            wall, cpu, peak = map(statistics.median, zip(*(timed(path) for _ in range(args.runs)), strict=True))
            times = f"{wall:.1f} s | {cpu:.1f} s | {cpu / pods * 1e6:.0f} ms"
            print(f"| {nodes:,} | {pods:,} | {path.stat().st_size >> 20} MiB | {times} | {peak:,.0f} MiB |", flush=True)


if __name__ == "__main__":
    main()
