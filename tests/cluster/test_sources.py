"""Restores, clones, populators and VolumeAttributesClasses."""

import pytest
from csi_provisioner_drivers.mock import Fault
from grpc import StatusCode

from provisioner.devcluster import objects
from provisioner.devcluster.client import identity
from provisioner.devcluster.objects import APPS, DRIVER, named
from tests.harness import bind, eventually, handed_claim, stays, wait_for_event, wait_for_volume
from tests.harness.asking import refusal, requests_for

GROUP = "snapshot.storage.k8s.io"
CLAIM = "PersistentVolumeClaim"
CLONING = "provisioner.storage.kubernetes.io/cloning-protection"
RESTORING = "provisioner.storage.kubernetes.io/volumesnapshot-as-source-protection"
QUICK = "--retry-interval-max=200ms"


@pytest.fixture
def driver(api, start_driver):
    api.create(objects.storage_class("fast", immediate=True))
    return start_driver(topology=False)


def snapshot(api, driver, name, namespace=APPS, ready=True, **content):
    driver.add_snapshot(f"snap-{name}")
    status = {"boundVolumeSnapshotContentName": name, "readyToUse": ready, "restoreSize": "1Gi"}
    made = api.create(named("VolumeSnapshot", name, namespace, status=status))
    owner = {"name": name, "namespace": namespace, "uid": made["metadata"]["uid"]}
    spec = {"driver": DRIVER, "sourceVolumeMode": "Filesystem", "volumeSnapshotRef": owner, **content}
    api.create(named("VolumeSnapshotContent", name, spec=spec, status={"snapshotHandle": f"snap-{name}"}))
    return made


def restore(api, name, source, **options):
    given = {"apiGroup": GROUP, "kind": "VolumeSnapshot", "name": source}
    return api.create(handed_claim(name, "fast", dataSource=given, **options))


def clone(api, name, source, **options):
    return api.create(handed_claim(name, "fast", dataSource={"kind": CLAIM, "name": source}, **options))


def bound_claim(api, name):
    claim = api.create(handed_claim(name, "fast"))
    pv = wait_for_volume(api, claim)
    return bind(api, claim, pv), pv["spec"]["csi"]["volumeHandle"]


def finalizers(api, obj):
    return api.get(*identity(obj))["metadata"].get("finalizers", [])


def test_sources_are_protected_while_they_are_copied_and_no_longer(api, crds, driver, start_sidecar):
    crds.install("VolumeSnapshot", "VolumeSnapshotContent")
    start_sidecar(driver, "--timeout=2m")
    original, handle = bound_claim(api, "original")
    api.patch(CLAIM, "original", {"metadata": {"finalizers": ["example.com/theirs"]}})
    nightly = snapshot(api, driver, "nightly")
    held = driver.hold("CreateVolume")
    restored, cloned = restore(api, "restored", "nightly", size="2Gi"), clone(api, "cloned", "original")

    held.wait(2)
    assert (finalizers(api, nightly), finalizers(api, original)) == ([RESTORING], ["example.com/theirs", CLONING])
    held.release()
    wait_for_volume(api, restored)
    wait_for_volume(api, cloned)
    assert requests_for(driver, restored)[0].volume_content_source.snapshot.snapshot_id == "snap-nightly"
    assert requests_for(driver, cloned)[0].volume_content_source.volume.volume_id == handle
    eventually(lambda: (finalizers(api, nightly), finalizers(api, original)) == ([], ["example.com/theirs"]))


def test_a_source_is_released_with_its_last_claim_also_after_a_restart(api, crds, driver, start_sidecar):
    crds.install("VolumeSnapshot", "VolumeSnapshotContent")
    sidecar = start_sidecar(driver, "--retry-interval-start=5m")
    original, nightly = bound_claim(api, "original")[0], snapshot(api, driver, "nightly")
    driver.config.faults.append(Fault("CreateVolume", StatusCode.OUT_OF_RANGE))
    waiting = [restore(api, f"restored-{n}", "nightly") for n in "12"] + [
        clone(api, f"c-{n}", "original") for n in "12"
    ]
    for claim in waiting:
        refusal(api, claim, "OUT_OF_RANGE")

    for name in ("restored-1", "c-1"):
        api.delete(CLAIM, name)
    stays(lambda: finalizers(api, nightly) and finalizers(api, original), 0.5)
    assert sidecar.stop() == 0
    for name in ("restored-2", "c-2"):
        api.delete(CLAIM, name)
    sidecar.start()
    eventually(lambda: not finalizers(api, nightly) and not finalizers(api, original))


def test_an_unfit_source_gets_no_call_and_a_reason(api, crds, driver, start_sidecar):
    crds.install("VolumeSnapshot", "VolumeSnapshotContent")
    start_sidecar(driver, QUICK)
    bound_claim(api, "original")
    api.create(objects.claim("unbound", "none"))
    snapshot(api, driver, "good")
    snapshot(api, driver, "slow", ready=False)
    snapshot(api, driver, "stolen", volumeSnapshotRef={"name": "stolen", "namespace": APPS, "uid": "another"})
    elsewhere = {"kind": CLAIM, "name": "original", "namespace": objects.CSI}
    refused = {
        "not ready": restore(api, "early", "slow"),
        "bound to another snapshot": restore(api, "thief", "stolen"),
        "asks for 512Mi, but snapshot apps/good has 1Gi": restore(api, "small", "good", size="512Mi"),
        "allow-volume-mode-change": restore(api, "block", "good", volumeMode="Block"),
        "is not Bound": clone(api, "too-soon", "unbound"),
        "A clone must ask for the same": clone(api, "block-clone", "original", volumeMode="Block"),
        "CrossNamespaceVolumeDataSource=true": api.create(handed_claim("far", "fast", dataSourceRef=elsewhere)),
    }
    filled = {"apiGroup": "populator.example.com", "kind": "Download", "name": "image"}
    populated = api.create(handed_claim("populated", "fast", dataSourceRef=filled))

    for text, claim in refused.items():
        refusal(api, claim, text)
    assert wait_for_event(api, populated, "Provisioning", "populator")["type"] == "Normal"
    assert len(driver.calls("CreateVolume")) == 1

    api.patch("VolumeSnapshot", "slow", {"status": {"readyToUse": True}}, subresource="status")
    leave = {f"{GROUP.replace('k8s', 'kubernetes')}/allow-volume-mode-change": "true"}
    api.patch("VolumeSnapshotContent", "good", {"metadata": {"annotations": leave}})
    wait_for_volume(api, refused["not ready"])
    assert wait_for_volume(api, refused["allow-volume-mode-change"])["spec"]["volumeMode"] == "Block"


def test_crds_may_arrive_late_and_another_namespace_needs_a_grant(api, crds, driver, start_sidecar):
    start_sidecar(driver, QUICK, "--feature-gates=CrossNamespaceVolumeDataSource=true")
    near = restore(api, "near", "own")
    shared = {"apiGroup": GROUP, "kind": "VolumeSnapshot", "name": "golden", "namespace": objects.CSI}
    far = api.create(handed_claim("far", "fast", dataSourceRef=shared))
    refusal(api, near, "the snapshot CRDs are not installed")
    refusal(api, far, "needs a ReferenceGrant, but that CRD is missing")
    wait_for_volume(api, api.create(handed_claim("plain", "fast")))

    crds.install()
    snapshot(api, driver, "own")
    golden = snapshot(api, driver, "golden", objects.CSI)
    wait_for_volume(api, near)
    refusal(api, far, "No ReferenceGrant in namespace csi")
    assert not requests_for(driver, far) and not finalizers(api, golden)

    grant = {
        "from": [{"group": "", "kind": CLAIM, "namespace": APPS}],
        "to": [{"group": GROUP, "kind": golden["kind"]}],
    }
    api.create(named("ReferenceGrant", "apps", objects.CSI, spec=grant))
    wait_for_volume(api, far)
    assert requests_for(driver, far)[0].volume_content_source.snapshot.snapshot_id == "snap-golden"
    eventually(lambda: not finalizers(api, golden))


def test_a_restore_that_comes_back_empty_is_deleted_and_never_gets_a_pv(api, crds, permissions, driver, start_sidecar):
    def forget_the_source_once(method, request, proceed):
        reply = proceed()
        if method == "CreateVolume" and len(driver.calls(method)) == 1:
            reply.volume.ClearField("content_source")
        return reply

    driver.hook = forget_the_source_once
    crds.install("VolumeSnapshot", "VolumeSnapshotContent")
    permissions.withhold("volumesnapshots", "update")  # As under an older chart.
    snapshot(api, driver, "nightly")
    start_sidecar(driver)
    claim = restore(api, "restored", "nightly")

    refusal(api, claim, "may not hold the data of snapshot apps/nightly")
    handle = wait_for_volume(api, claim)["spec"]["csi"]["volumeHandle"]
    [deleted] = driver.calls("DeleteVolume")
    assert [disk.id for disk in driver.disks()] == [handle] != [deleted.volume_id]


def test_an_attributes_class_becomes_mutable_parameters(api, driver, start_sidecar):
    api.create(named("VolumeAttributesClass", "foreign", driverName="other.example.com", parameters={"iops": "1"}))
    start_sidecar(driver, QUICK)
    gold, foreign = (
        api.create(handed_claim(name, "fast", volumeAttributesClassName=name)) for name in ("gold", "foreign")
    )

    refusal(api, foreign, "is for the driver other.example.com")
    refusal(api, gold, "VolumeAttributesClass gold does not exist")
    api.create(named("VolumeAttributesClass", "gold", driverName=DRIVER, parameters={"iops": "9000"}))
    assert wait_for_volume(api, gold)["spec"]["volumeAttributesClassName"] == "gold"
    assert [disk.mutable_parameters for disk in driver.disks()] == [{"iops": "9000"}]
