"""Answers the look-ups of volumes/preparation.py from the API server."""

from collections.abc import Mapping, Sequence

from provisioner.kube.api import resources
from provisioner.kube.api.storage import AttributesClass
from provisioner.kube.api.types import Claim, Node, Volume
from provisioner.kube.client import Client
from provisioner.kube.errors import NotFound
from provisioner.volumes.sources import Content, Grant, VolumeSnapshot

# Kubernetes 1.31 to 1.33 serve only the beta version.
_ATTRIBUTES_CLASS_VERSIONS = (
    resources.ATTRIBUTE_CLASSES,
    resources.ATTRIBUTE_CLASSES._replace(api_version="storage.k8s.io/v1beta1"),
)


class LiveLookups:
    """Every method raises ApiError."""

    def __init__(self, client: Client) -> None:
        self._client = client

    async def claim(self, namespace: str, name: str) -> Claim | None:
        return await self._client.get(resources.CLAIMS, Claim, name, namespace)

    async def volume(self, name: str) -> Volume | None:
        return await self._client.get(resources.VOLUMES, Volume, name)

    async def snapshot(self, namespace: str, name: str) -> VolumeSnapshot | None:
        return await self._client.get(resources.SNAPSHOTS, VolumeSnapshot, name, namespace)

    async def snapshot_content(self, name: str) -> Content | None:
        return await self._client.get(resources.SNAPSHOT_CONTENTS, Content, name)

    async def attributes_class(self, name: str) -> AttributesClass | None:
        for resource in _ATTRIBUTES_CLASS_VERSIONS:
            if found := await self._client.get(resource, AttributesClass, name):
                return found
        return None

    async def reference_grants(self, namespace: str) -> Sequence[Grant] | None:
        try:
            return await self._client.list_all(resources.GRANTS, Grant, namespace)
        except NotFound:
            return None

    async def node_labels(self, name: str) -> Mapping[str, str] | None:
        node = await self._client.get(resources.NODES, Node, name)
        return node.metadata.labels if node else None
