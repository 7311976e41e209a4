"""What a class and a claim promise of a disk and its PV. Each check returns what is wrong, or None."""

from provisioner.devcluster.objects import ZONE
from tests.simulation.controllers import policy_of
from tests.simulation.places import class_allows, disk_reaches, volume_admits

_RESERVED = "csi.storage.k8s.io/"
_DELETION_SECRET = "volume.kubernetes.io/provisioner-deletion-secret-"


def secret_named_by(storage_class, use):
    """Its name and namespace, or None."""
    parameters = storage_class.get("parameters", {})
    name, namespace = (parameters.get(f"{_RESERVED}{use}-secret-{part}") for part in ("name", "namespace"))
    return (name, namespace) if name else None


def misplacement(disk, classes, selected_nodes, zone_key):
    """`classes` are all that have had the name, and `selected_nodes` the labels of all that the claim has had."""
    places = [{ZONE: place.get(zone_key), **place} for place in disk.places]
    if not all(any(class_allows(each, place) for each in classes) for place in places):
        return f"{disk} is where its class does not allow it"
    if selected_nodes and not any(disk_reaches(disk, labels) for labels in selected_nodes):
        return f"{disk} is out of reach of the node that was selected for its claim"
    return None


def wrong_affinity(volume, disk, nodes, zone_key):
    """The PV must admit the nodes that the driver's own keys would, and no node that joins later without the driver."""
    late_nodes = [{ZONE: place[zone_key]} for place in disk.places if zone_key in place]
    for labels in (*nodes, *late_nodes):
        if volume_admits(volume, labels) != disk_reaches(disk, labels):
            return f"the PV of {disk} is wrong about a node with the labels {labels}"
    return None


def difference_from_class(volume, claim, storage_class):
    """The policy Retain in place of Delete is judged elsewhere."""
    spec, annotations = volume["spec"], volume["metadata"]["annotations"]
    parameters = storage_class.get("parameters", {})
    stage_secret = spec["csi"].get("nodeStageSecretRef")
    deletion_secret = tuple(annotations.get(f"{_DELETION_SECRET}{part}") for part in ("name", "namespace"))
    found_and_wanted = {
        "claim": (spec["claimRef"]["name"], claim["metadata"]["name"]),
        "class": (spec["storageClassName"], storage_class["metadata"]["name"]),
        "policy": (policy_of(volume), "Retain" if policy_of(volume) == "Retain" else storage_class["reclaimPolicy"]),
        "pool": (spec["csi"]["volumeAttributes"].get("pool"), parameters.get("pool")),
        "mount options": (spec.get("mountOptions"), storage_class.get("mountOptions")),
        "Secret for nodes": (
            stage_secret and (stage_secret["name"], stage_secret["namespace"]),
            secret_named_by(storage_class, "node-stage"),
        ),
        "Secret for deletion": (
            deletion_secret if all(deletion_secret) else None,
            secret_named_by(storage_class, "provisioner"),
        ),
    }
    for field, (found, wanted) in found_and_wanted.items():
        if found != wanted:
            return f"PV {volume['metadata']['name']} has the {field} {found}, and not {wanted}"
    return None
