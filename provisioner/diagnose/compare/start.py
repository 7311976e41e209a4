"""What a sidecar that started on this snapshot would do, found with the sidecar's own rules."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from provisioner.diagnose.compare.reports import StartAction
from provisioner.diagnose.scheduler.cluster import Cluster
from provisioner.diagnose.state.cluster_state import ClusterState
from provisioner.errors import Refusal
from provisioner.kube.api.types import Claim
from provisioner.volumes import builder, pv, sources
from provisioner.volumes.records import Action, handle_if_readable, pending_action_of
from provisioner.volumes.volume_request import CLAIM, SNAPSHOT, Source


class Step(NamedTuple):
    action: StartAction
    held_back: bool = False  # It is due, but something keeps the sidecar from doing it. The detail says what.


def steps_at_start(cluster: Cluster, driver: str) -> list[Step]:
    state = cluster.state
    waiting = _waiting_claims(state)
    return [
        *_creations(cluster, driver, waiting),
        *_deletions(state, driver),
        *_volume_finalizers(state, driver),
        *_released_sources(state, driver, waiting),
    ]


def _waiting_claims(state: ClusterState) -> list[Claim]:
    served = {volume.spec.claim_ref.uid for volume in state.volumes.values() if volume.spec.claim_ref} - {""}
    return [
        claim
        for _, claim in sorted(state.claims.items())
        if not claim.spec.volume_name and not claim.metadata.deletion_timestamp and claim.metadata.uid not in served
    ]


def _creations(cluster: Cluster, driver: str, waiting: list[Claim]) -> Iterator[Step]:
    for claim in waiting:
        storage_class = cluster.state.classes.get(claim.class_name)
        if storage_class is None or not claim.handed_to(driver) or builder.belongs_to_populator(claim):
            continue
        waits_for_pod = storage_class.waits_for_pod and not claim.selected_node
        if waits_for_pod or not builder.serves(driver, storage_class.provisioner):
            continue
        title = f"pvc/{claim.metadata.namespace}/{claim.metadata.name}"
        try:
            volume = cluster.sidecar.forecast(claim, storage_class, claim.selected_node).volume
        except Refusal as refusal:
            yield Step(StartAction(action="create", object=title, detail=str(refusal)), held_back=True)
        else:
            yield Step(StartAction(action="create", object=title, detail=f"volume {volume.metadata.name}"))


def _deletions(state: ClusterState, driver: str) -> Iterator[Step]:
    attached_to = {one.spec.source.persistent_volume_name: one.spec.node_name for one in state.attachments.values()}
    due = {}
    keepers = defaultdict(list)  # By handle, the PVs that still need the disk.
    for name, volume in sorted(state.volumes.items()):
        action = pending_action_of(volume, driver)
        handle = handle_if_readable(volume, driver)
        if action and action.task is Action.DELETE:
            due[name] = handle
        if name not in due or name in attached_to:
            keepers[handle].append(name)
    for name, handle in due.items():
        if name in attached_to:
            obstacle = f"It is still attached to node {attached_to[name]}."
        elif not handle:
            obstacle = f"It names no disk of {driver}."
        elif keepers[handle]:
            obstacle = f"The PV {keepers[handle][0]} refers to its disk {handle} too."
        else:
            obstacle = ""
        deletion = StartAction(action="delete", object=f"pv/{name}", detail=obstacle or f"disk {handle}")
        yield Step(deletion, held_back=bool(obstacle))


def _volume_finalizers(state: ClusterState, driver: str) -> Iterator[Step]:
    for name, volume in sorted(state.volumes.items()):
        action = pending_action_of(volume, driver)
        if action and action.task is Action.PROTECT:
            yield Step(StartAction(action="addFinalizer", object=f"pv/{name}", detail=pv.FINALIZER))
        elif action and action.task is Action.UNPROTECT:
            yield Step(StartAction(action="removeFinalizer", object=f"pv/{name}", detail=pv.FINALIZER))


def _released_sources(state: ClusterState, driver: str, waiting: list[Claim]) -> Iterator[Step]:
    """The source of a finished copy loses the finalizer that protected it."""
    needed = {builder.source_of(claim) for claim in waiting}
    for kind, short_name in ((CLAIM, "pvc"), (SNAPSHOT, "volumesnapshot")):
        finalizer = sources.FINALIZERS[kind]
        for (namespace, name), found in sorted(state.tables[kind].items()):
            source = Source(kind, namespace, name)
            if finalizer in found.metadata.finalizers and source not in needed and _is_ours(state, source, driver):
                title = f"{short_name}/{namespace}/{name}"
                yield Step(StartAction(action="removeFinalizer", object=title, detail=finalizer))


def _is_ours(state: ClusterState, source: Source, driver: str) -> bool:
    found = state.tables[source.kind][source.namespace, source.name]
    if source.kind == CLAIM:
        volume = state.volumes.get(found.spec.volume_name)
        return volume is None or bool(handle_if_readable(volume, driver))
    content = state.tables["VolumeSnapshotContent"].get(found.content_name)
    return content is None or content.spec.driver == driver
