"""Gives each PV its state. People delete what this calls unused, so that word needs evidence."""

from collections import defaultdict
from typing import get_args

from provisioner.diagnose.inventory.reports import Inventory, State, Total, VolumeRow
from provisioner.diagnose.scheduler.cluster import required_of
from provisioner.diagnose.scheduler.nodes.index import Nodes
from provisioner.diagnose.state.cluster_state import ClusterState, Key
from provisioner.diagnose.wording import counted
from provisioner.errors import UsageError
from provisioner.kube.api.types import Volume
from provisioner.topology.segments import BETA_ZONE, ZONE
from provisioner.volumes.drivers import driver_behind
from provisioner.volumes.repairs import repair_of

_UNUSED = ("unmounted", "released", "available")


def inventory(state: ClusterState, namespace: str | None, *, only_unused: bool = False) -> Inventory:
    """A namespace has the PVs whose claim is or was in it. None stands for all PVs."""
    if not state.knows("PersistentVolume"):
        state.note_lack("PersistentVolume", "the list is not whole" if state.volumes else "there is nothing to list")
        if not state.volumes:
            raise UsageError(" ".join(state.notes))
    lister = _Lister(state)
    volumes = [volume for _, volume in sorted(state.volumes.items()) if namespace in (None, _claim_key(volume)[0])]
    if others := len(state.volumes) - len(volumes):
        state.note(f"Only namespace {namespace} is listed. With -A there would be {counted(others, 'more PV')}.")
    rows = [lister.row(volume) for volume in volumes]
    has_unknown = any(row.state == "unknown" for row in rows)
    if only_unused:
        rows = [row for row in rows if row.state in _UNUSED and not row.unfinished]
    groups = {name: [row for row in rows if row.state == name] for name in get_args(State)}
    totals = {name: _total(group) for name, group in groups.items() if group} | {"all": _total(rows)}
    return Inventory(ok=not (only_unused and has_unknown), volumes=rows, totals=totals)


def _total(rows: list[VolumeRow]) -> Total:
    return Total(volumes=len(rows), bytes=sum(row.bytes for row in rows))


def _claim_key(volume: Volume) -> Key:
    reference = volume.spec.claim_ref
    return (reference.namespace, reference.name) if reference else ("", "")


class _Lister:
    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._nodes = Nodes(state.nodes)
        self._users: dict[Key, list[str]] = defaultdict(list)
        for pod in state.pods_with_claims():
            for claim_name in () if pod.finished else dict.fromkeys(pod.claim_names):
                self._users[pod.metadata.namespace, claim_name].append(pod.metadata.name)

    def row(self, volume: Volume) -> VolumeRow:
        key = _claim_key(volume)
        found = self._state_of(volume)
        repair = repair_of(volume)
        if not repair and found != "released" and (claim := self._state.claims.get(key)):
            repair = repair_of(claim)
        return VolumeRow(
            name=volume.metadata.name,
            state=found,
            bytes=volume.size,
            claim="/".join(key) if volume.spec.claim_ref else "",
            storage_class=volume.class_name,
            zones=self._zones_of(volume),
            reclaim_policy=volume.spec.reclaim_policy,
            driver=driver_behind(volume),
            created=volume.metadata.creation_timestamp,
            pods=sorted(self._users[key]) if found == "in-use" else [],
            unfinished=repair.command if repair else "",
        )

    def _state_of(self, volume: Volume) -> State:
        """A pod that waits counts as a user, and one that has finished does not."""
        if volume.status.phase in ("Released", "Failed"):
            return "released"
        reference, key = volume.spec.claim_ref, _claim_key(volume)
        claim = self._state.claims.get(key)
        is_reserved_only = volume.status.phase == "Available" and not (
            claim and claim.spec.volume_name == volume.metadata.name
        )
        if reference is None or is_reserved_only:
            return "available"
        if self._users.get(key):
            return "in-use"
        if self._state.knows("Pod", key[0]):
            return "unmounted"
        self._state.note_lack("Pod", "it is not known whether some PVs are in use")
        return "unknown"

    def _zones_of(self, volume: Volume) -> list[str]:
        """Those that the PV names, or else those of the nodes that its affinity admits."""
        required = required_of(volume)
        terms = required.node_selector_terms if required else ()
        expressions = [one for term in terms for one in term.match_expressions if one.operator == "In"]
        labels = volume.metadata.labels
        zones = {zone for one in expressions if one.key in (ZONE, BETA_ZONE) for zone in one.values}
        zones = zones or set(labels.get(ZONE, labels.get(BETA_ZONE, "")).split("__")) - {""}
        zones = zones or {zone for one in expressions if one.key.lower().endswith("zone") for zone in one.values}
        if required and not zones:
            admitted = self._nodes.selected(required)
            zones = {zone for zone, nodes in self._nodes.zones.items() if zone and not nodes.isdisjoint(admitted)}
        return sorted(zones)
