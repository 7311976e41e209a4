"""The indexes, as PVs and VolumeAttachments come, change and go."""

import msgspec
from msgspec.structs import replace

from provisioner.kube.api.types import Attachment
from provisioner.volumes.disks import disk_named
from provisioner.volumes.index import Attached, AttachmentIndex, VolumeIndex, attached
from provisioner.volumes.records import Action, PendingAction, VolumeRecord

DRIVER = "disk.example.com"


def put(index, items, name, new):
    old = items.pop(name, None)
    if new:
        items[name] = new
    index.changed(name, old, new)


def record(handle, claim_uid):
    return VolumeRecord(handle, disk_named(handle, DRIVER), claim_uid, None)


def test_a_disk_keeps_its_other_pvs_when_one_goes():
    records = {name: record("shared", name) for name in ("first", "second", "third")}
    index = VolumeIndex(DRIVER, records, AttachmentIndex({}))
    put(index, records, "second", None)
    assert index.volumes_of_disk("shared") == ["first", "third"]


def test_a_pv_is_found_under_its_present_claim_alone():
    records = {}
    index = VolumeIndex(DRIVER, records, AttachmentIndex({}))
    put(index, records, "pv", record("disk", "old"))
    put(index, records, "pv", record("disk", "new"))
    assert index.by_claim == {"new": ("pv",)}
    put(index, records, "pv", None)
    assert index.by_claim == {}


def test_a_pv_is_blocked_until_its_last_attachment_goes():
    attachments = {"on-a": Attached("pv", "a"), "on-b": Attached("pv", "b")}
    index = AttachmentIndex(attachments)
    put(index, attachments, "on-a", None)
    assert index.blocker_of("pv").node == "b"
    put(index, attachments, "on-b", None)
    assert index.blocker_of("pv") is None


def test_a_fresh_attachment_of_the_disks_other_released_pv_blocks_the_deletion():
    due = replace(record("shared", ""), action=PendingAction(Action.DELETE, "uid", "Delete", 0, False, "", None))
    index = VolumeIndex(DRIVER, {"first": due, "second": due}, AttachmentIndex({}))
    assert index.deletion_blocker("first", "shared") is None
    listed_just_now = AttachmentIndex({"on-a": Attached("second", "a")})
    assert "second" in index.deletion_blocker("first", "shared", listed_just_now).cause


def test_the_attachment_of_an_inline_volume_is_not_kept():
    inline = {"metadata": {"name": "inline"}, "spec": {"nodeName": "a", "source": {"inlineVolumeSpec": {}}}}
    assert attached(msgspec.convert(inline, Attachment)) is None


def test_a_pv_without_a_disk_is_found_by_its_claim():
    index = VolumeIndex(DRIVER, {"pv": VolumeRecord("", None, "claim", None)}, AttachmentIndex({}))
    assert index.by_claim == {"claim": ("pv",)} and not index.volumes_of_disk("")
