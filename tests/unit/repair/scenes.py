"""Clusters for the plans of move and rebind. Zones a, b and c have the nodes a-1, b-1 and c-1."""

import msgspec

from provisioner.cli.sidecar import flags
from provisioner.devcluster import objects
from provisioner.devcluster.objects import APPS, DRIVER, ZONE
from provisioner.diagnose.scheduler.cluster import Cluster
from provisioner.diagnose.state.cluster_state import ClusterState
from provisioner.diagnose.state.kinds import KINDS
from provisioner.kube.api.types import Meta
from provisioner.repair.move.eligibility import SnapshotClass
from provisioner.repair.move.planning import Planner, Wish
from provisioner.repair.selection import ClaimSelection
from provisioner.repair.swap.placement import Placement
from tests.harness.labelling import volume

BASE = [*objects.zonal_nodes("abc"), objects.storage_class("fast")]
SNAPSHOT_CLASSES = [SnapshotClass(Meta(name="snap"), DRIVER)]
READY = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
_SETTINGS = flags.parse([])


def released(name, zone, claim="data-db-0", policy="Retain", **spec):
    owner = {"namespace": APPS, "name": claim, "uid": "gone"}
    spec = {"storageClassName": "fast", "claimRef": owner, "persistentVolumeReclaimPolicy": policy} | spec
    return volume(name, terms=[{ZONE: [zone]}], **spec) | {"status": {"phase": "Released"}}


def bound(name, zone, **spec):
    """A claim, and its PV `pv-NAME`."""
    modes = {"accessModes": spec["accessModes"]} if "accessModes" in spec else {}
    metadata = {"uid": f"uid-{name}", "annotations": {"pv.kubernetes.io/bind-completed": "yes"}}
    claim = objects.claim(name, "fast", volumeName=f"pv-{name}", metadata=metadata, **modes)
    pv = released(f"pv-{name}", zone, name, "Delete", **spec)
    pv["spec"]["claimRef"]["uid"] = f"uid-{name}"
    return [each | {"status": {"phase": "Bound"}} for each in (claim, pv)]


def pod(name, claims, zone=None, owner=("StatefulSet", "db"), **spec):
    """Ready in that zone, or else Pending."""
    made = objects.pod(name, claims, labels={"app": owner[1] if owner else name}, **spec)
    made["metadata"]["uid"] = f"uid-{name}"
    if owner:
        made["metadata"]["ownerReferences"] = [{"kind": owner[0], "name": owner[1], "controller": True}]
    if zone:
        made["spec"]["nodeName"] = f"{zone}-1"
    return made | {"status": READY if zone else {"phase": "Pending"}}


def database(zones, templates=("data",), **spec):
    """The StatefulSet db, with one ready replica in each of these zones."""
    workload = objects.stateful_set("db", "fast", len(zones), **spec)
    [template] = workload["spec"]["volumeClaimTemplates"]
    workload["spec"]["volumeClaimTemplates"] = [template | {"metadata": {"name": name}} for name in templates]
    made = [workload]
    spec.pop("nodeName", None)
    for number, zone in enumerate(zones):
        claims = [f"{name}-db-{number}" for name in templates]
        made += [pod(f"db-{number}", claims, zone, **spec), *(obj for name in claims for obj in bound(name, zone))]
    return made


def placement_of(made):
    state = ClusterState(0)
    state.live = True
    for obj in made:
        if obj["kind"] in KINDS:
            state.add(obj["kind"], [msgspec.convert(obj, KINDS[obj["kind"]].shape)])
    return Placement(Cluster(state, _SETTINGS))


def plan_move(made, *names, snapshot_classes=SNAPSHOT_CLASSES, **wish):
    """Without names, for every claim."""
    return Planner(placement_of(made), snapshot_classes, Wish(ClaimSelection(APPS, names), **wish)).plan()
