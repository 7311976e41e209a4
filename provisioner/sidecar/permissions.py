"""The permissions that a sidecar needs, and what it costs to lack each. `doctor` and the dry run both check these."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from provisioner.kube.api import resources as api
from provisioner.kube.api.resources import Resource
from provisioner.sidecar.settings import Settings

_WATCH = ("list", "watch")
_REPLICA_SETS = Resource("apps/v1", "ReplicaSet", "replicasets")


class Need(NamedTuple):
    resource: Resource
    verbs: tuple[str, ...]
    cost: str  # What follows without it.
    severity: Literal["problem", "warning"] = "problem"
    namespace: str = ""
    name: str = ""


ALWAYS = (
    Need(api.VOLUMES, ("get", *_WATCH, "create", "patch", "delete"), "it can neither make nor delete volumes"),
    Need(api.CLAIMS, ("get", *_WATCH, "update"), "it cannot serve claims"),
    Need(api.CLASSES, _WATCH, "it cannot serve claims"),
    Need(api.EVENTS, ("create", "patch"), "claims get no events", "warning"),
)
FOR_TOPOLOGY = (Need(api.NODES, _WATCH, "it makes no volume"), Need(api.CSI_NODES, _WATCH, "it makes no volume"))
FOR_ATTACHMENTS = Need(api.ATTACHMENTS, _WATCH, "it deletes no volume")
FOR_ATTRIBUTES = Need(api.ATTRIBUTE_CLASSES, ("get",), "claims with a VolumeAttributesClass get no volume", "warning")


def for_leases(settings: Settings, namespace: str) -> Iterator[Need]:
    if settings.leader_election:
        yield Need(api.LEASES, ("get", "create", "update"), "it never becomes the leader", namespace=namespace)
    journal_verbs = ("get", "list", "create", "update")
    if settings.journal == "required":
        yield Need(api.LEASES, journal_verbs, "it makes no volume under --journal=required", namespace=namespace)
    else:
        cost = "the journal lives in memory, and a restart in the middle of a CreateVolume can leak a disk"
        yield Need(api.LEASES, journal_verbs, cost, "warning", namespace)


def for_capacity(settings: Settings, namespace: str, *, in_deployment: bool) -> Iterator[Need]:
    """The objects' owner is found by reading the pod, and for a Deployment its ReplicaSet."""
    if not settings.enable_capacity:
        return
    cost = "it publishes no capacity"
    yield Need(api.CAPACITIES, (*_WATCH, "create", "update", "delete"), cost, namespace=namespace)
    if settings.capacity_ownerref_level >= 0:
        yield Need(api.PODS, ("get",), cost, namespace=namespace)
    if settings.capacity_ownerref_level >= 2 and in_deployment:
        yield Need(_REPLICA_SETS, ("get",), cost, namespace=namespace)


def for_sources(settings: Settings) -> Iterator[Need]:
    yield Need(api.SNAPSHOTS, ("get",), "it restores no snapshot", "warning")
    yield Need(api.SNAPSHOT_CONTENTS, ("get",), "it restores no snapshot", "warning")
    if settings.gates["CrossNamespaceVolumeDataSource"]:
        yield Need(api.GRANTS, ("list",), "it copies nothing from another namespace")
