"""What a sidecar that started on this snapshot would do, found with the sidecar's own rules."""

from collections.abc import Iterator
from typing import NamedTuple

from provisioner.diagnose.compare.reports import StartAction
from provisioner.diagnose.scheduler.cluster import Cluster
from provisioner.diagnose.state.cluster_state import ClusterState
from provisioner.errors import Refusal
from provisioner.kube.api.types import Claim
from provisioner.volumes import builder, pv, sources
from provisioner.volumes.claims import is_pending, needs_volume, why_not_now
from provisioner.volumes.disks import handle_if_readable
from provisioner.volumes.index import VolumeIndex
from provisioner.volumes.records import Action, pending_action_of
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
        claim for _, claim in sorted(state.claims.items()) if needs_volume(claim) and claim.metadata.uid not in served
    ]


def _creations(cluster: Cluster, driver: str, waiting: list[Claim]) -> Iterator[Step]:
    for claim in waiting:
        storage_class = cluster.state.classes.get(claim.class_name)
        if storage_class is None or not is_pending(claim, driver):
            continue
        # In per-node mode the forecast plays the election, so a claim without a node counts as served.
        if why_not_now(claim, storage_class, driver, per_node=False):
            continue
        title = f"pvc/{claim.metadata.namespace}/{claim.metadata.name}"
        try:
            volume = cluster.sidecar.forecast(claim, storage_class, claim.selected_node).volume
        except Refusal as refusal:
            yield Step(StartAction(action="create", object=title, detail=str(refusal)), held_back=True)
        else:
            yield Step(StartAction(action="create", object=title, detail=f"volume {volume.metadata.name}"))


def _deletions(state: ClusterState, driver: str) -> Iterator[Step]:
    index = VolumeIndex.of(driver, state.volumes.values(), state.attachments.values())
    for name, volume in sorted(state.volumes.items()):
        action = pending_action_of(volume, driver)
        if action and action.task is Action.DELETE:
            handle = handle_if_readable(volume, driver)
            blocker = index.deletion_blocker(name, handle)
            detail = blocker.cause if blocker else f"disk {handle}"
            yield Step(StartAction(action="delete", object=f"pv/{name}", detail=detail), held_back=bool(blocker))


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
