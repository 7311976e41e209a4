import msgspec
import pytest

from provisioner.devcluster.objects import DRIVER
from provisioner.errors import Refusal
from provisioner.kube.api.types import Volume
from provisioner.volumes import sources
from provisioner.volumes.volume_request import CLAIM, SNAPSHOT, Source
from tests.unit.volumes.samples import claim, options, volume_request

GROUP = "snapshot.storage.k8s.io"
DELETED = {"deletionTimestamp": "2025-01-01T00:00:00Z"}
MODE_CHANGE = "snapshot.storage.kubernetes.io/allow-volume-mode-change"


def restored(meta=None, status=None, spec=None, notes=None, given=None, handle="snap-1", **copy):
    owner = {"namespace": "apps", "name": "nightly", "uid": "1"}
    snapshot = {"metadata": owner | (meta or {}), "status": {"readyToUse": True, "restoreSize": "1Gi"} | (status or {})}
    content = {
        "metadata": {"annotations": notes or {}},
        "spec": {"driver": DRIVER, "volumeSnapshotRef": owner} | (spec or {}),
        "status": {"snapshotHandle": handle, "restoreSize": 1 << 30},
    }
    return sources.check_snapshot(
        volume_request(dataSource={"apiGroup": GROUP, "kind": SNAPSHOT, "name": "nightly"}, **copy),
        msgspec.convert(snapshot, sources.VolumeSnapshot),
        msgspec.convert(content, sources.Content),
        given or options(),
    )


def cloned(meta=None, size="1Gi", phase="Bound", claim_phase="Bound", class_name="fast", **spec):
    original = claim(
        "original", {"uid": "1"} | (meta or {}), {"phase": claim_phase}, size=size, storageClassName=class_name
    )
    spec = {"claimRef": {"uid": "1"}, "csi": {"driver": DRIVER, "volumeHandle": "vol-1"}} | spec
    volume = msgspec.convert({"spec": spec, "status": {"phase": phase}}, Volume)
    return sources.check_clone(
        volume_request(dataSource={"kind": CLAIM, "name": "original"}), original, volume, options()
    )


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"spec": {"sourceVolumeMode": "Block"}, "volumeMode": "Block"},
        {"status": {"restoreSize": None}},
        {"meta": DELETED | {"finalizers": [sources.FINALIZERS[SNAPSHOT]]}},
        {"spec": {"sourceVolumeMode": "Block"}, "notes": {MODE_CHANGE: "True"}},
        {"spec": {"sourceVolumeMode": "Block"}, "given": options(prevent_mode_conversion=False)},
    ],
)
def test_a_fit_snapshot_gives_its_handle(change):
    assert restored(**change) == "snap-1"


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"meta": DELETED}, "being deleted"),
        ({"meta": {"uid": "2"}}, "another snapshot"),
        ({"meta": {"namespace": "other"}}, "another snapshot"),
        ({"meta": {"name": "other"}}, "another snapshot"),
        ({"handle": None}, "not ready"),
        ({"spec": {"sourceVolumeMode": "Filesystem"}, "volumeMode": "Block"}, "of a Filesystem volume"),
        ({"spec": {"driver": "other"}}, "of the driver other"),
        ({"status": {"readyToUse": None}}, "not ready"),
        ({"status": {"restoreSize": (1 << 30) + 1}}, "at least that"),
        ({"status": {"restoreSize": "much"}}, "cannot be read"),
        ({"spec": {"sourceVolumeMode": "Block"}, "notes": {MODE_CHANGE: "false"}}, "of a Block volume"),
    ],
)
def test_an_unfit_snapshot_is_refused(change, text):
    with pytest.raises(Refusal, match=text):
        restored(**change)


def test_a_fit_claim_gives_its_volumes_handle():
    assert cloned() == cloned(size="1G") == "vol-1"


def test_a_deleted_claim_that_waits_for_its_clones_is_still_cloned():
    assert cloned(meta=DELETED | {"finalizers": [sources.FINALIZERS[CLAIM]]}) == "vol-1"


@pytest.mark.parametrize(
    ("change", "text"),
    [
        ({"meta": DELETED}, "being deleted"),
        ({"claimRef": {"uid": "someone-else"}}, "not Bound"),
        ({"phase": "Released"}, "not Bound"),
        ({"claimRef": None}, "not Bound"),
        ({"claim_phase": "Lost"}, "not Bound"),
        ({"class_name": None}, "no storageClassName"),
        ({"csi": None}, "not a CSI volume"),
        ({"csi": {"driver": "other"}}, "not a CSI volume"),
        ({"volumeMode": "Block"}, "volumeMode Block"),
        ({"size": "2Gi"}, "at least that"),
    ],
)
def test_an_unfit_claim_is_not_cloned(change, text):
    with pytest.raises(Refusal, match=text):
        cloned(**change)


def test_one_grant_must_match_both_the_user_and_the_source():
    user, target = {"kind": CLAIM, "namespace": "apps"}, {"group": GROUP, "kind": SNAPSHOT}

    def check(*pairs):
        grants = [msgspec.convert({"spec": {"from": [one], "to": [other]}}, sources.Grant) for one, other in pairs]
        sources.check_grant(Source(SNAPSHOT, "images", "golden"), "apps", grants)

    near_misses = [
        (user | {"namespace": "other"}, target),
        (user | {"kind": "Pod"}, target),
        (user | {"group": "example.com"}, target),
        (user, target | {"name": "silver"}),
        (user, {"kind": CLAIM}),
        (user, target | {"group": "example.com"}),
        (user, target | {"kind": "VolumeGroupSnapshot"}),
    ]
    with pytest.raises(Refusal, match="No ReferenceGrant in namespace images"):
        check(*near_misses)
    check(*near_misses, (user, target))
    check((user, target | {"name": "golden"}))


def test_a_claim_is_granted_under_the_core_group():
    spec = {"from": [{"kind": CLAIM, "namespace": "apps"}], "to": [{"kind": CLAIM}]}
    grants = [msgspec.convert({"spec": spec}, sources.Grant)]
    sources.check_grant(Source(CLAIM, "images", "golden"), "apps", grants)
    with pytest.raises(Refusal, match="No ReferenceGrant"):
        sources.check_grant(Source(SNAPSHOT, "images", "golden"), "apps", grants)


def test_a_source_that_names_no_place_may_be_copied_anywhere():
    assert sources.data_of_snapshot("snap-1", sources.Content()) == ("snap-1", None, "")
    assert sources.data_of_volume("vol-1", Volume()) == ("vol-1", None, "")


def test_a_snapshot_without_a_status_has_no_content_yet():
    assert sources.VolumeSnapshot().content_name == ""
