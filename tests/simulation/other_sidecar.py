"""A sidecar that keeps no journal, such as the Go one during a roll-back. It does only what leaves a trace."""

from provisioner.devcluster import objects
from provisioner.devcluster.objects import APPS, CSI
from tests.simulation.controllers import VOLUMES, volume_name
from tests.simulation.faults import trace
from tests.simulation.leases import is_page


def take_the_lease(world):
    """As client-go does, it begins a new term and leaves the annotations as they are."""
    for lease in world.store.all("leases"):
        if not is_page(lease):
            spec = {"holderIdentity": "other-sidecar", "leaseTransitions": lease["spec"]["leaseTransitions"] + 1}
            world.store.patch("leases", lease["metadata"]["name"], {"spec": spec}, CSI)


def serve(world, claim):
    """Writes the PV for a claim whose disk is already made, and the event that says so."""
    name = volume_name(claim)
    trace.info("Another sidecar serves the claim of %s", name)
    world.judge.may_retain.add(name)
    [disk] = world.disks_of(claim)
    write_volume(world, claim, disk, "Delete")
    event = {"involvedObject": _reference(claim), "type": "Normal", "reason": "ProvisioningSucceeded"}
    world.store.create("events", objects.named("Event", f"{name}.served", APPS, **event), APPS)


def write_volume(world, claim, disk, policy, handle=None):
    """People who write a PV by hand copy one of these."""
    terms = [
        {"matchExpressions": [{"key": key, "operator": "In", "values": [value]} for key, value in place.items()]}
        for place in disk.places
    ]
    spec = {
        "accessModes": claim["spec"]["accessModes"],
        "capacity": {"storage": str(disk.size)},
        "claimRef": _reference(claim),
        "csi": {"driver": world.driver.name, "volumeHandle": handle or disk.id},
        "nodeAffinity": {"required": {"nodeSelectorTerms": terms}},
        "persistentVolumeReclaimPolicy": policy,
        "storageClassName": claim["spec"]["storageClassName"],
    }
    metadata = {"annotations": {"pv.kubernetes.io/provisioned-by": world.driver.name}}
    world.store.create(VOLUMES, objects.named("PersistentVolume", volume_name(claim), metadata=metadata, spec=spec))


def _reference(claim):
    names = {field: claim["metadata"][field] for field in ("namespace", "name", "uid")}
    return {"apiVersion": "v1", "kind": "PersistentVolumeClaim", **names}
