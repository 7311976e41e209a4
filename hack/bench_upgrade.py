"""Times `upgrade-volumes --vendor-keys --apply` on a local control plane, and checks what it leaves.

Usage: python hack/bench_upgrade.py [NUMBER OF PVS]
"""

import subprocess
import sys
import time

from provisioner.devcluster import objects
from provisioner.devcluster.client import Object
from provisioner.devcluster.plane import ControlPlane
from provisioner.devcluster.processes import python_command

DRIVER = "ebs.csi.aws.com"
KEY = "topology.ebs.csi.aws.com/zone"
ZONES = ("us-east-1a", "us-east-1b", "us-east-1c")
NAMESPACES = 20


def claim_for(number: int) -> Object:
    bound = {"annotations": {"pv.kubernetes.io/bind-completed": "yes"}}
    namespace = f"team-{number % NAMESPACES}"
    return objects.claim(f"data-{number}", "gp3", namespace=namespace, metadata=bound, volumeName=f"pv-{number}")


def volume_for(number: int, claim: Object) -> Object:
    term = {"matchExpressions": [{"key": KEY, "operator": "In", "values": [ZONES[number % len(ZONES)]]}]}
    spec = {
        "capacity": {"storage": "1Gi"},
        "accessModes": ["ReadWriteOnce"],
        "storageClassName": "gp3",
        "persistentVolumeReclaimPolicy": "Delete",
        "csi": {"driver": DRIVER, "volumeHandle": f"vol-{number:017x}"},
        "claimRef": {field: claim["metadata"][field] for field in ("name", "namespace", "uid")},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [term]}},
    }
    metadata = {
        "annotations": {"pv.kubernetes.io/provisioned-by": DRIVER},
        "finalizers": ["kubernetes.io/pv-protection", "external-provisioner.volume.kubernetes.io/finalizer"],
    }
    return objects.named("PersistentVolume", f"pv-{number}", metadata=metadata, spec=spec)


def count_bound_claims(cluster: ControlPlane) -> int:
    claims = (claim for n in range(NAMESPACES) for claim in cluster.api.list("PersistentVolumeClaim", f"team-{n}"))
    return sum(claim["status"]["phase"] == "Bound" for claim in claims)


def populate(cluster: ControlPlane, count: int) -> None:
    api = cluster.api
    api.create_all(objects.zonal_nodes(ZONES, 10, KEY, DRIVER))
    api.create_all(objects.named("Namespace", f"team-{number}") for number in range(NAMESPACES))
    claims = api.create_all(map(claim_for, range(count)))
    api.create_all(volume_for(number, claim) for number, claim in enumerate(claims))
    # Kubernetes' default. The tests' period of one second would keep the PV controller busy with this many claims.
    cluster.controller_manager.command.append("--pvclaimbinder-sync-period=15s")
    cluster.controller_manager.start()
    while count_bound_claims(cluster) < count:
        time.sleep(3)


def main(count: int) -> None:
    with ControlPlane() as cluster:
        populate(cluster, count)
        print(f"{count:,} claims are Bound.", flush=True)
        flags = [f"--kubeconfig={cluster.kubeconfig()}", f"--backup-dir={cluster.folder / 'backups'}"]
        command = [*python_command("provisioner.cli.main:main"), "upgrade-volumes", "--vendor-keys", "--apply", *flags]
        began = time.monotonic()
        subprocess.run(command, check=True)
        seconds = time.monotonic() - began
        converted = sum(
            objects.affinity(pv)[0].keys() == {objects.ZONE} and pv["spec"]["persistentVolumeReclaimPolicy"] == "Delete"
            for pv in cluster.api.list("PersistentVolume")
        )
        bound = count_bound_claims(cluster)
    print(f"{seconds:.0f} s: {converted:,} of {count:,} PVs converted, {bound:,} claims Bound.")
    sys.exit(0 if converted == bound == count else 1)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 2000)
