"""Times `csi-provisioner compare` on a JSON dump, as `kubectl get -o json` prints it, of PVs that all get translated.

Usage: python hack/bench_compare.py [--volumes 10000] [--nodes 5000] [--runs 3]
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from bench_explain import DRIVER, DRIVER_ZONE, Object, node, stored, zone_of


def provisioned(number: int) -> Iterator[Object]:
    """A claim, and the PV that the Go sidecar writes for it."""
    shared = {"accessModes": ["ReadWriteOnce"], "storageClassName": "gp3", "volumeMode": "Filesystem"}
    claim = stored("v1", "PersistentVolumeClaim", f"data-{number}", {"namespace": "default"}, status={"phase": "Bound"})
    volume_name = f"pvc-{claim['metadata']['uid']}"
    yield claim | {"spec": {**shared, "resources": {"requests": {"storage": "10Gi"}}, "volumeName": volume_name}}
    terms = [{"matchExpressions": [{"key": DRIVER_ZONE, "operator": "In", "values": [zone_of(number)]}]}]
    spec = {
        **shared,
        "capacity": {"storage": "10Gi"},
        "claimRef": {key: claim["metadata"][key] for key in ("namespace", "name", "uid")},
        "csi": {"driver": DRIVER, "volumeHandle": f"vol-{number:017x}"},
        "nodeAffinity": {"required": {"nodeSelectorTerms": terms}},
        "persistentVolumeReclaimPolicy": "Delete",
    }
    metadata = {
        "annotations": {"pv.kubernetes.io/provisioned-by": DRIVER},
        "finalizers": ["external-provisioner.volume.kubernetes.io/finalizer"],
    }
    yield stored("v1", "PersistentVolume", volume_name, metadata, spec=spec, status={"phase": "Bound"})


def write_dump(path: Path, volumes: int, nodes: int) -> None:
    items = [stored("storage.k8s.io/v1", "StorageClass", "gp3", {}, provisioner=DRIVER)]
    items += [obj for number in range(nodes) for obj in node(number)]
    items += [obj for number in range(volumes) for obj in provisioned(number)]
    path.write_text(json.dumps({"apiVersion": "v1", "items": items, "kind": "List"}, indent=4))


def timed(path: Path, volumes: int) -> float:
    """Wall seconds of the whole command."""
    command = [sys.executable, "-m", "provisioner", "compare", "--driver", DRIVER, "-f", str(path), "-o", "json"]
    began = time.monotonic()
    done = subprocess.run(command, stdout=subprocess.PIPE, check=True)
    seconds = time.monotonic() - began
    translated = {difference["volume"] for difference in json.loads(done.stdout)["differences"]}
    if len(translated) != volumes:
        sys.exit(f"compare found {len(translated):,} translated PVs among {volumes:,}.")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--volumes", type=int, default=10_000)
    parser.add_argument("--nodes", type=int, default=5000)
    parser.add_argument("--runs", type=int, default=3, help="The median is shown.")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "dump.json"
        write_dump(path, args.volumes, args.nodes)
        runs = [timed(path, args.volumes) for _ in range(args.runs)]
        seconds = f"{statistics.median(runs):.1f} s ({min(runs):.1f} to {max(runs):.1f})"
        print("| PVs | Nodes | JSON | Wall |\n|---|---|---|---|")
        print(f"| {args.volumes:,} | {args.nodes:,} | {path.stat().st_size >> 20} MiB | {seconds} |")


if __name__ == "__main__":
    main()
