"""The ways in which users have lost disks, or been left with ones that they could not get rid of."""

import pytest
from csi_provisioner_drivers.mock import Fault, Status
from grpc import StatusCode

from provisioner.devcluster import objects
from provisioner.devcluster.client import identity
from provisioner.devcluster.objects import APPS, CSI, DRIVER, SELECTED_NODE
from provisioner.volumes.pv import DELETION_SECRET, FINALIZER
from provisioner.volumes.sources import FINALIZERS
from provisioner.volumes.volume_request import CLAIM, SNAPSHOT
from tests.harness import (
    bind,
    eventually,
    handed_claim,
    journal,
    release,
    set_phase,
    stays,
    wait_for_event,
    wait_for_volume,
)


@pytest.fixture(autouse=True)
def _storage(api):
    api.create_all([*objects.zonal_nodes("ab"), objects.storage_class("fast")])


def submit(api, name, class_name="fast", **options):
    return api.create(handed_claim(name, class_name, node="a-1", **options))


def bound(api, name, class_name="fast"):
    claim = submit(api, name, class_name)
    pv = wait_for_volume(api, claim)
    return bind(api, claim, pv), pv


def finalizers(api, obj):
    return api.get(*identity(obj))["metadata"].get("finalizers", [])


def set_policy(api, pv, policy):
    api.patch("PersistentVolume", pv["metadata"]["name"], {"spec": {"persistentVolumeReclaimPolicy": policy}})


def snapshot_of(api, driver, name):
    status = {"readyToUse": True, "boundVolumeSnapshotContentName": name}
    snapshot = api.create(objects.named("VolumeSnapshot", name, APPS, status=status))
    owner = {"name": name, "namespace": APPS, "uid": snapshot["metadata"]["uid"]}
    spec, status = {"driver": DRIVER, "volumeSnapshotRef": owner}, {"snapshotHandle": driver.add_snapshot(name).id}
    api.create(objects.named("VolumeSnapshotContent", name, spec=spec, status=status))
    return snapshot, {"apiGroup": "snapshot.storage.k8s.io", "kind": SNAPSHOT, "name": name}


def test_a_pv_that_is_deleted_before_its_claim_takes_its_disk_along_later(api, driver, start_sidecar):
    start_sidecar(driver)
    claim, pv = bound(api, "data")
    api.patch("PersistentVolume", pv["metadata"]["name"], {"metadata": {"finalizers": None}})
    eventually(lambda: finalizers(api, pv) == [FINALIZER])
    api.delete(*identity(pv))
    bound(api, "later")
    eventually(lambda: journal.balanced(api, driver, 2))

    release(api, claim, pv)
    eventually(lambda: journal.balanced(api, driver, 1))


def test_a_finalizer_that_another_controller_adds_at_the_same_moment_is_untouched(api, driver, proxy, start_sidecar):
    start_sidecar(driver, kubeconfig=proxy.kubeconfig)
    (claim, deleted), (_, retained) = bound(api, "deleted"), bound(api, "retained")
    for pv in (deleted, retained):
        api.patch("PersistentVolume", pv["metadata"]["name"], {"metadata": {"finalizers": ["a.io/old", FINALIZER]}})
    held = proxy.hold("patch", "persistentvolumes")
    release(api, claim, deleted)
    set_policy(api, retained, "Retain")
    held.wait(2)
    # A PV that is being deleted can get no new finalizer, but they can move.
    for pv, theirs in ((deleted, [FINALIZER, "a.io/old"]), (retained, [FINALIZER, "a.io/new"])):
        api.patch("PersistentVolume", pv["metadata"]["name"], {"metadata": {"finalizers": theirs}})
    held.release()

    eventually(lambda: [finalizers(api, pv) for pv in (deleted, retained)] == [["a.io/old"], ["a.io/new"]])
    assert [disk.name for disk in driver.disks()] == [retained["metadata"]["name"]]


def test_deletion_goes_ahead_without_the_class_or_the_secret(api, driver, start_sidecar):
    parameters = {"csi.storage.k8s.io/secret-name": "${pvc.name}", "csi.storage.k8s.io/secret-namespace": CSI}
    api.create(objects.storage_class("locked", parameters=parameters))
    api.create_all(objects.named("Secret", name, CSI, stringData={"key": name}) for name in ("kept", "gone"))
    start_sidecar(driver)
    volumes = [bound(api, name, "locked") for name in ("kept", "gone")]
    api.delete("StorageClass", "locked")
    api.delete("Secret", "gone", CSI)

    for claim, pv in volumes:
        release(api, claim, pv)
        api.wait_gone(*identity(pv))
    assert [dict(request.secrets) for request in driver.calls("DeleteVolume")] == [{"key": "kept"}, {}]
    assert not driver.disks()


def test_a_pv_that_names_no_secret_is_deleted_with_that_of_its_class_whoever_provisions_it(api, driver, start_sidecar):
    start_sidecar(driver)
    claim, pv = bound(api, "data")
    parameters = {"csi.storage.k8s.io/secret-name": "old", "csi.storage.k8s.io/secret-namespace": CSI}
    api.create(objects.named("Secret", "old", CSI, stringData={"key": "value"}))
    api.create(objects.storage_class("foreign", "other.example.com", parameters=parameters))
    unnamed = dict.fromkeys([f"{DELETION_SECRET}name", f"{DELETION_SECRET}namespace"])
    change = {"metadata": {"annotations": unnamed}, "spec": {"storageClassName": "foreign"}}
    api.patch("PersistentVolume", pv["metadata"]["name"], change)

    release(api, claim, pv)
    api.wait_gone(*identity(pv))
    assert [dict(request.secrets) for request in driver.calls("DeleteVolume")] == [{"key": "value"}]


def test_deletion_waits_for_the_detach_with_one_normal_event(api, driver, start_sidecar):
    # No retry could come in time: only the detach itself can start the deletion.
    start_sidecar(driver, "--retry-interval-start=1h", "--retry-interval-max=1h")
    spec = {"attacher": DRIVER, "nodeName": "a-1"}
    claim = api.create(objects.claim("data", "fast", driver=DRIVER))
    source = {"persistentVolumeName": f"pvc-{claim['metadata']['uid']}"}
    for name in ("one", "two"):
        api.create(objects.named("VolumeAttachment", name, spec=spec | {"source": source}))
    api.patch("PersistentVolumeClaim", "data", {"metadata": {"annotations": {SELECTED_NODE: "a-1"}}})
    pv = wait_for_volume(api, claim)
    release(api, claim, pv)
    wait_for_event(api, pv, "WaitingForDetach", "a-1")
    api.delete("VolumeAttachment", "one")
    stays(lambda: not driver.calls("DeleteVolume"), 0.5)

    api.delete("VolumeAttachment", "two")
    eventually(lambda: journal.balanced(api, driver, 0))
    assert [(event["type"], event["count"]) for event in api.events(pv)] == [("Normal", 1)]


def test_a_stale_cache_deletes_no_volume_that_was_retained_or_bound_again(api, driver, proxy, start_sidecar):
    start_sidecar(driver, kubeconfig=proxy.kubeconfig)
    volumes = [bound(api, name) for name in ("retained", "rebound")]
    eventually(lambda: journal.balanced(api, driver, 2))
    held = proxy.hold("get", "persistentvolumes")
    for claim, pv in volumes:
        release(api, claim, pv)
    held.wait(2)
    proxy.silence("persistentvolumes")
    (_, retained), (_, rebound) = volumes
    set_policy(api, retained, "Retain")
    set_phase(api, rebound, "Bound")
    looks = len(proxy.seen("get", "persistentvolumes"))
    held.release()
    eventually(lambda: len(proxy.seen("get", "persistentvolumes")) >= looks + 4)
    assert not driver.calls("DeleteVolume")

    # The cache never sees that it was otherwise for a while.
    set_policy(api, retained, "Delete")
    api.wait_gone(*identity(retained))
    assert journal.balanced(api, driver, 1)


def test_a_late_watch_hides_no_attachment_and_no_second_pv_and_a_timely_one_spares_the_list(
    api, driver, proxy, start_sidecar
):
    start_sidecar(driver, "--retry-interval-max=200ms", kubeconfig=proxy.kubeconfig)
    (lone_claim, lone), (claim, pv) = bound(api, "lone"), bound(api, "data")
    lists = len(proxy.seen("list", "persistentvolumes"))
    release(api, lone_claim, lone)
    api.wait_gone(*identity(lone))
    assert len(proxy.seen("list", "persistentvolumes")) == lists

    eventually(lambda: proxy.watches("volumeattachments"))
    proxy.silence("volumeattachments")
    spec = {"attacher": DRIVER, "nodeName": "a-1", "source": {"persistentVolumeName": pv["metadata"]["name"]}}
    api.create(objects.named("VolumeAttachment", "unseen", spec=spec))
    release(api, claim, pv)
    wait_for_event(api, pv, "WaitingForDetach", "a-1")

    proxy.silence("persistentvolumes")
    spec = {"accessModes": ["ReadWriteOnce"], "capacity": {"storage": "1Gi"}, "csi": pv["spec"]["csi"]}
    api.create(objects.named("PersistentVolume", "twin", spec=spec))
    api.delete("VolumeAttachment", "unseen")
    wait_for_event(api, pv, "VolumeFailedDelete", "the PV twin refers to it too")
    assert len(driver.calls("DeleteVolume")) == 1


def test_a_disk_that_a_pv_uses_is_never_deleted_on_account_of_another(api, driver, proxy, start_sidecar):
    def too_small(method, request, proceed):
        if method == "CreateVolume":
            request.name, request.capacity_range.required_bytes = "shared", 1 << 30
            request.ClearField("accessibility_requirements")
        return proceed()

    start_sidecar(driver, kubeconfig=proxy.kubeconfig)
    claim, pv = bound(api, "data")
    spec = {"accessModes": ["ReadWriteOnce"], "capacity": {"storage": "1Gi"}}
    api.create(objects.named("PersistentVolume", "twin", spec=spec | {"csi": pv["spec"]["csi"]}))
    release(api, claim, pv)
    wait_for_event(api, pv, "VolumeFailedDelete", "the PV twin refers to it too")

    # Only the API server knows of this PV.
    proxy.silence("persistentvolumes")
    source = {"driver": DRIVER, "volumeHandle": driver.add_disk("vol-shared", name="shared").id}
    api.create(objects.named("PersistentVolume", "by-hand", spec=spec | {"csi": source}))
    driver.hook = too_small
    greedy = submit(api, "greedy", size="2Gi")
    wait_for_event(api, greedy, "ProvisioningFailed", "The PV by-hand refers to it")
    assert not driver.calls("DeleteVolume")


def test_a_source_is_released_when_the_claim_that_copies_it_is_deleted(api, crds, driver, start_sidecar):
    def copy_both(round_name):
        copies = [submit(api, f"{round_name}-{n}", dataSource=source) for n, source in enumerate(references)]
        eventually(lambda: protection() == [[FINALIZERS[SNAPSHOT]], [FINALIZERS[CLAIM]]])
        return copies

    def protection():
        return [finalizers(api, source) for source in (snapshot, original)]

    crds.install("VolumeSnapshot", "VolumeSnapshotContent")
    sidecar = start_sidecar(driver, "--retry-interval-max=200ms")
    (snapshot, reference), (original, _) = snapshot_of(api, driver, "nightly"), bound(api, "original")
    references = [reference, {"kind": CLAIM, "name": "original"}]
    driver.config.faults.append(Fault("CreateVolume", StatusCode.INTERNAL))
    for copy in copy_both("running"):
        api.delete(*identity(copy))
    eventually(lambda: protection() == [[], []])

    copies = copy_both("crashed")
    sidecar.kill()
    for copy in copies:
        api.delete(*identity(copy))
    driver.config.faults.clear()
    sidecar.start()
    eventually(lambda: protection() == [[], []])


def test_a_deleted_claims_source_is_kept_only_until_the_driver_has_answered(api, crds, driver, start_sidecar):
    crds.install("VolumeSnapshot", "VolumeSnapshotContent")
    snapshot, reference = snapshot_of(api, driver, "nightly")
    start_sidecar(driver, "--retry-interval-max=200ms")
    driver.config.faults.append(Fault("CreateVolume", StatusCode.ABORTED))
    copy = submit(api, "copy", dataSource=reference)
    driver.wait_for("CreateVolume", 1)
    api.delete(*identity(copy))
    stays(lambda: finalizers(api, snapshot) == [FINALIZERS[SNAPSHOT]], 0.5)

    driver.config.faults[0] = Fault("CreateVolume", StatusCode.INTERNAL)
    eventually(lambda: not finalizers(api, snapshot))


def test_a_call_is_repeated_to_its_end_though_its_claim_node_and_source_are_deleted(api, crds, driver, start_sidecar):
    crds.install("VolumeSnapshot", "VolumeSnapshotContent")
    snapshot, reference = snapshot_of(api, driver, "nightly")
    start_sidecar(driver, "--timeout=500ms", "--retry-interval-max=200ms")
    held = driver.hold("CreateVolume", after=True)
    submit(api, "deleted", dataSource=reference)
    moved = submit(api, "moved")
    eventually(lambda: len(driver.disks()) == 2)
    for kind, name in ((CLAIM, "deleted"), ("Node", "a-1"), ("CSINode", "a-1"), ("VolumeSnapshotContent", "nightly")):
        api.delete(kind, name)
    api.delete(*identity(snapshot), force=True)
    api.patch(CLAIM, "moved", {"metadata": {"annotations": {SELECTED_NODE: "b-1"}}})
    driver.wait_for("CreateVolume", len(driver.calls("CreateVolume")) + 4)

    held.release()
    assert objects.affinity(wait_for_volume(api, moved)) == [{objects.DRIVER_ZONE: ["a"]}]
    eventually(lambda: journal.balanced(api, driver, 1))
    assert len({request.SerializeToString(deterministic=True) for request in driver.calls("CreateVolume")}) == 2


def test_a_late_sync_of_a_claim_does_not_bring_its_deleted_volume_back(api, driver, proxy, start_sidecar):
    start_sidecar(driver, kubeconfig=proxy.kubeconfig)
    held = driver.hold("CreateVolume")
    claim = submit(api, "data")
    held.wait()
    proxy.silence("persistentvolumeclaims")
    held.release()
    pv = wait_for_volume(api, claim)
    release(api, bind(api, claim, pv), pv)

    # To the sidecar the claim still waits, and now has no volume. Deleting the PV makes it look.
    eventually(lambda: proxy.seen("get", "persistentvolumeclaims"))
    stays(lambda: len(driver.calls("CreateVolume")) == 1, 0.5)
    eventually(lambda: journal.balanced(api, driver, 0))


def test_a_disk_whose_pv_was_refused_goes_with_its_claim_though_replies_are_lost(api, driver, proxy, start_sidecar):
    def losing_replies(method, request, proceed):
        if method == "DeleteVolume" and len(driver.calls(method)) < 3:
            proceed()
            raise Status(StatusCode.UNAVAILABLE, "The reply is lost.")
        return proceed()

    driver.hook, denial = losing_replies, proxy.refuse("create", "persistentvolumes", 403)
    start_sidecar(driver, "--retry-interval-max=200ms", kubeconfig=proxy.kubeconfig)
    claim = submit(api, "data")
    wait_for_event(api, claim, "ProvisioningFailed", "stays in the journal")
    denial.wait(len(denial.reached) + 2)

    api.delete(*identity(claim))
    eventually(lambda: journal.balanced(api, driver, 0))
    wait_for_event(api, claim, "ProvisioningFailed", "The reply is lost")
    assert len({request.volume_id for request in driver.calls("DeleteVolume")}) == 1
