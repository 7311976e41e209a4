"""Answers the sidecar's look-ups from a cluster's state."""

from collections.abc import Mapping, Sequence
from typing import Any

from provisioner.diagnose.state.cluster_state import ClusterState, Key
from provisioner.kube.api.storage import AttributesClass
from provisioner.kube.api.types import Claim, ClaimStatus, Volume
from provisioner.volumes import sources
from provisioner.volumes.lookups import NotKnown


class StateLookups:
    """Where the state cannot tell, the check is left out, and a note says so."""

    def __init__(self, state: ClusterState) -> None:
        self._state = state

    async def claim(self, namespace: str, name: str) -> Claim | None:
        found: Claim | None = self._source("PersistentVolumeClaim", (namespace, name))
        return found

    async def volume(self, name: str) -> Volume | None:
        found: Volume | None = self._object("PersistentVolume", name)
        return found

    async def snapshot(self, namespace: str, name: str) -> sources.VolumeSnapshot | None:
        found: sources.VolumeSnapshot | None = self._source("VolumeSnapshot", (namespace, name))
        return found

    async def snapshot_content(self, name: str) -> sources.Content | None:
        found: sources.Content | None = self._object("VolumeSnapshotContent", name)
        return found

    async def attributes_class(self, name: str) -> AttributesClass | None:
        found: AttributesClass | None = self._object("VolumeAttributesClass", name)
        return found

    async def reference_grants(self, namespace: str) -> Sequence[sources.Grant] | None:
        if not self._state.knows("ReferenceGrant"):
            raise self._not_known(f"ReferenceGrant that a source in namespace {namespace} needs")
        grants = self._state.tables["ReferenceGrant"].values()
        return [grant for grant in grants if grant.metadata.namespace == namespace]

    async def node_labels(self, name: str) -> Mapping[str, str] | None:
        node = self._state.nodes.get(name)
        return node.metadata.labels if node else None

    def _object(self, kind: str, name: str) -> Any:
        found = self._state.tables[kind].get(name)
        if found is None and not self._state.knows(kind):
            raise self._not_known(f"{kind} {name}")
        return found

    def _source(self, kind: str, key: Key) -> Any:
        """A source that is only a manifest so far has no status to judge, and files may just leave a source out."""
        found = self._state.tables[kind].get(key)
        if found:
            is_known = bool(found.metadata.uid) or found.status not in (None, ClaimStatus())
        else:
            is_known = self._state.live and self._state.knows(kind)
        if not is_known:
            raise self._not_known(f"source {kind} {'/'.join(key)}")
        return found

    def _not_known(self, what: str) -> NotKnown:
        self._state.note_gap(f"The {what} is not checked, because its state is not known.")
        return NotKnown()
