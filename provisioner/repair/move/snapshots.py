"""Deletes a snapshot that a move has taken, with its content and its data, also under a class that retains.

The snapshot controller deletes a content only if it sees the policy Delete while the snapshot is being deleted. It may
make the content a moment after we have looked for it, or its cache may lack our change. It makes none once the
snapshot is gone, so a content that is left then is deleted directly.
"""

import msgspec

from provisioner.kube.api.resources import SNAPSHOT_CONTENTS, SNAPSHOTS
from provisioner.kube.api.types import Object
from provisioner.kube.client import Client, Json
from provisioner.repair.replace.replacer import Replacer

# The snapshot sidecar acts on the deletion of a content only if it has this annotation.
BEING_DELETED = "snapshot.storage.kubernetes.io/volumesnapshot-being-deleted"
_SECONDS_TO_GO = 15


async def delete_with_content(replacer: Replacer, name: str, namespace: str) -> list[str]:
    """Returns sentences about what may be left over."""
    client = replacer.client
    snapshot = await replacer.persist(client.get, SNAPSHOTS, Object, name, namespace)
    if snapshot is None:
        return []
    uid = snapshot.metadata.uid

    async def is_settled() -> bool:
        """The snapshot is read first: only if it was gone by then does a missing content stay missing."""
        present = await client.get(SNAPSHOTS, Object, name, namespace)
        content = await _content_set_to_delete(client, uid)
        if content and content.metadata.deletion_timestamp:
            return True
        if present and present.metadata.uid == uid:
            return False
        if content:
            change = {"metadata": {"uid": content.metadata.uid, "annotations": {BEING_DELETED: "yes"}}}
            await client.patch(SNAPSHOT_CONTENTS, content.metadata.name, change)
            await client.delete(SNAPSHOT_CONTENTS, content.metadata.name, uid=content.metadata.uid)
        return True

    await replacer.persist(_content_set_to_delete, client, uid)
    await replacer.persist(client.delete, SNAPSHOTS, name, namespace)
    if await replacer.patience.until(is_settled, _SECONDS_TO_GO):
        return []
    if await replacer.persist(_content_set_to_delete, client, uid):  # The controller deletes it when it gets that far.
        return []
    return [
        f"VolumeSnapshot {name} is still being deleted. If its class retains, VolumeSnapshotContent "
        f"{_content_name(uid)} may be left."
    ]


def _content_name(snapshot_uid: str) -> str:
    """The snapshot controller gives this name to a content that it makes, before the snapshot's status names it."""
    return f"snapcontent-{snapshot_uid}"


async def _content_set_to_delete(client: Client, snapshot_uid: str) -> Object | None:
    """The content that was made for the snapshot, if there is one, after its policy has been set to Delete."""
    name = _content_name(snapshot_uid)
    content = await client.get(SNAPSHOT_CONTENTS, Json, name)
    if not content or content["spec"]["volumeSnapshotRef"].get("uid") != snapshot_uid:
        return None
    if content["spec"].get("deletionPolicy") != "Delete":
        change = {"metadata": {"uid": content["metadata"]["uid"]}, "spec": {"deletionPolicy": "Delete"}}
        await client.patch(SNAPSHOT_CONTENTS, name, change)
    return msgspec.convert(content, Object)
