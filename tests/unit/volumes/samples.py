"""Claims, classes and requests for the tests of the pure steps."""

import msgspec

from provisioner.devcluster import objects
from provisioner.kube.api.types import Claim, StorageClass, Volume
from provisioner.volumes import sources
from provisioner.volumes.builder import build_request
from provisioner.volumes.lookups import NotKnown
from provisioner.volumes.options import RequestOptions

UID = "0f8fad5b-d9cb-469f-a165-70867728950e"
CAPABILITIES = frozenset({"CREATE_DELETE_VOLUME", "CREATE_DELETE_SNAPSHOT", "CLONE_VOLUME", "MODIFY_VOLUME"})
CLONE = {"kind": "PersistentVolumeClaim", "name": "original"}
RESTORE = {"apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": "nightly"}


def options(capabilities=CAPABILITIES, **changes):
    return RequestOptions(objects.DRIVER, frozenset(capabilities), **changes)


def claim(name="data", metadata=None, status=None, **spec):
    made = objects.claim(name, "fast", metadata={"uid": UID, **(metadata or {})}, **spec)
    return msgspec.convert(made | {"status": status or {}}, Claim)


def volume_request(parameters=None, given=None, **spec):
    fast = objects.storage_class("fast", parameters=parameters or {}, mountOptions=["noatime"])
    return build_request(claim(**spec), msgspec.convert(fast, StorageClass), given or options())


class Answers:
    """Look-ups that give each method's fixed answer, and remember which were asked."""

    def __init__(self, **answers):
        self.answers, self.asked = answers, []

    def __getattr__(self, method):
        async def look_up(*_):
            self.asked.append(method)
            if self.answers.get(method) is NotKnown:
                raise NotKnown
            return self.answers.get(method)

        return look_up


def source_in(key, *values, **more):
    """A claim to clone and a snapshot to restore, both in these places."""
    expressions = [{"key": key, "operator": "In", "values": list(values)}]
    spec = {
        "claimRef": {"uid": "1"},
        "csi": {"driver": objects.DRIVER, "volumeHandle": "vol-1"},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": expressions}]}},
    }
    owner = {"namespace": "apps", "name": "nightly", "uid": "2"}
    snapshot = {"metadata": owner, "status": {"readyToUse": True, "boundVolumeSnapshotContentName": "content"}}
    content = {
        "spec": {
            "driver": objects.DRIVER,
            "volumeSnapshotRef": owner,
            "nodeAffinity": [{"matchLabelExpressions": expressions}],
        },
        "status": {"snapshotHandle": "snap-1"},
    }
    return Answers(
        claim=claim("original", {"uid": "1"}, {"phase": "Bound"}, volumeName="pv-1"),
        volume=msgspec.convert({"spec": spec, "status": {"phase": "Bound"}}, Volume),
        snapshot=msgspec.convert(snapshot, sources.VolumeSnapshot),
        snapshot_content=msgspec.convert(content, sources.Content),
        **more,
    )
