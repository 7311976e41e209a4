"""Every permission that the sidecar uses, and what it costs to lack each.

`doctor` and the dry run check an account against this table, and a test holds the roles in deploy/ to it.
"""

from collections.abc import Iterator
from enum import Enum, auto
from typing import Literal, NamedTuple

from provisioner.kube.api import resources as api
from provisioner.kube.api.resources import Resource
from provisioner.sidecar.settings import Settings

_WATCH = ("list", "watch")
_REPLICA_SETS = Resource("apps/v1", "ReplicaSet", "replicasets")


class Feature(Enum):
    """What a driver must be able to do for a permission to be of use."""

    TOPOLOGY = auto()
    ATTACHING = auto()
    SNAPSHOTS = auto()
    ATTRIBUTE_CLASSES = auto()


class Need(NamedTuple):
    resource: Resource
    verbs: tuple[str, ...]
    cost: str  # What follows without it.
    severity: Literal["problem", "warning"] = "problem"
    namespace: str = ""
    name: str = ""
    only_for: Feature | None = None

    def lacking(self, verbs: list[str]) -> str:
        """A clause that follows the name of the account."""
        where = f" in namespace {self.namespace}" if self.namespace else ""
        return f"may not {', '.join(verbs)} {self.resource.qualified}{where}, so {self.cost}"


def needs(settings: Settings, lease_namespace: str, capacity_namespace: str, *, in_deployment: bool) -> Iterator[Need]:
    """All that these flags call for, but for Secrets, which depend on the classes."""
    yield Need(api.VOLUMES, ("get", *_WATCH, "create", "patch", "delete"), "it can neither make nor delete volumes")
    yield Need(api.CLAIMS, ("get", *_WATCH, "update"), "it cannot serve claims")
    yield Need(api.CLASSES, _WATCH, "it cannot serve claims")
    yield Need(api.CLASSES, ("get",), "a claim whose class is missing is not told so", "warning")
    yield Need(api.EVENTS, ("create", "patch"), "claims get no events", "warning")
    cost = "after a restart it may keep a disk that nobody has used, for lack of evidence"
    yield Need(api.EVENTS, ("list",), cost, "warning")
    yield Need(api.ATTACHMENTS, _WATCH, "it deletes no volume", only_for=Feature.ATTACHING)
    if settings.gates["VolumeAttributesClass"]:
        cost = "claims with a VolumeAttributesClass get no volume"
        yield Need(api.ATTRIBUTE_CLASSES, ("get",), cost, "warning", only_for=Feature.ATTRIBUTE_CLASSES)
    yield from _for_nodes(settings)
    yield from _for_sources(settings)
    yield from _for_leases(settings, lease_namespace)
    if settings.enable_capacity:
        yield from _for_capacity(settings, capacity_namespace, in_deployment)


def _for_nodes(settings: Settings) -> Iterator[Need]:
    if not settings.gates["Topology"]:
        return
    if settings.node_deployment:
        cost = "a claim gets no volume if its class or the node selector names a label that is no key of the driver"
        yield Need(api.NODES, ("get",), cost, "warning", only_for=Feature.TOPOLOGY)
    else:
        yield Need(api.NODES, _WATCH, "it makes no volume", only_for=Feature.TOPOLOGY)
        yield Need(api.CSI_NODES, _WATCH, "it makes no volume", only_for=Feature.TOPOLOGY)


def _for_sources(settings: Settings) -> Iterator[Need]:
    for resource, verb, cost in (
        (api.SNAPSHOTS, "get", "it restores no snapshot"),
        (api.SNAPSHOT_CONTENTS, "get", "it restores no snapshot"),
        (api.SNAPSHOTS, "update", "a snapshot can be deleted while it is being restored"),
        (api.SNAPSHOTS, "list", "a snapshot can keep its finalizer for ever after a crash"),
    ):
        yield Need(resource, (verb,), cost, "warning", only_for=Feature.SNAPSHOTS)
    if settings.gates["CrossNamespaceVolumeDataSource"]:
        yield Need(api.GRANTS, ("list",), "it copies nothing from another namespace")


def _for_leases(settings: Settings, namespace: str) -> Iterator[Need]:
    if settings.leader_election:
        yield Need(api.LEASES, ("get", "create", "update"), "it never becomes the leader", namespace=namespace)
    journal_verbs = ("get", "list", "create", "update")
    if settings.journal == "required":
        yield Need(api.LEASES, journal_verbs, "it makes no volume under --journal=required", namespace=namespace)
    else:
        cost = "the journal lives in memory, and a restart in the middle of a CreateVolume can leak a disk"
        yield Need(api.LEASES, journal_verbs, cost, "warning", namespace)


def _for_capacity(settings: Settings, namespace: str, in_deployment: bool) -> Iterator[Need]:
    """The objects' owner is found by reading the pod, and for a Deployment its ReplicaSet."""
    cost = "it publishes no capacity"
    yield Need(api.CAPACITIES, (*_WATCH, "create", "update", "delete"), cost, namespace=namespace)
    if settings.capacity_ownerref_level >= 0:
        yield Need(api.PODS, ("get",), cost, namespace=namespace)
    if settings.capacity_ownerref_level >= 2 and in_deployment:
        yield Need(_REPLICA_SETS, ("get",), cost, namespace=namespace)
