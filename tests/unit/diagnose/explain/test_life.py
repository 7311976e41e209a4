"""A claim is judged through its whole life, and where another object is the cause, that object is named."""

import pytest

from provisioner.devcluster import objects
from provisioner.devcluster.objects import APPS, DRIVER, HOSTNAME, ZONE, named
from provisioner.volumes.repairs import HELD, OLD_CONVERSION, OLD_HOLD_REGION, REPAIR
from tests.unit.diagnose.explain.healthy import CLAIM, DAY, HOUR, POD, VOLUME, Dump, condition, snapshot, warned
from tests.unit.diagnose.running import run, saved
from tests.unit.diagnose.scenes import (
    BETA_ZONE,
    ago,
    attachment,
    controller,
    deployment,
    expression,
    in_place,
    lease,
    stored,
    volume,
)

RESIZER_LEASE = "external-resizer-mock-csi-example-com"


@pytest.fixture
def dump():
    made = Dump()
    made.drop("Event")
    return made


@pytest.fixture
def explain(ask, dump):
    return lambda question: ask(dump.objects, "explain", question).json


def assert_stuck(said, cause, remedy=""):
    assert not said["ok"] and cause in said["summary"] and remedy in said["wayOut"], said


def only_group(explain):
    [group] = explain("-A")["groups"]
    return [name.replace(f"/{APPS}", "") for name in group["objects"]]


def test_a_failed_resize_is_stuck_and_holds_up_no_pod(dump, explain):
    dump.grow(condition("ControllerResizeError", message="the tier ends at 2Gi"))
    assert_stuck(explain(f"pvc/{CLAIM}"), "asks for 5Gi, and has 1Gi. The resize has failed: the tier ends", "lower")
    assert only_group(explain) == [f"pvc/{CLAIM}"]
    assert "the tier ends" in " ".join(explain(f"pod/{POD}")["warnings"])


def test_a_resize_that_fails_on_the_node_quotes_the_pods_event(dump, explain):
    dump.grow()
    dump.set("volume.spec.capacity.storage", "5Gi")
    dump.add(warned(dump.pod, "VolumeResizeFailed", f"NodeExpandVolume failed for {VOLUME}: bad superblock"))
    assert_stuck(explain(f"pvc/{CLAIM}"), "bad superblock", "node plugin")


def test_a_file_system_that_does_not_grow_is_stuck_only_under_a_running_pod(dump, explain):
    dump.grow(condition("FileSystemResizePending", age=HOUR))
    dump.set("volume.spec.capacity.storage", "5Gi")
    assert_stuck(explain(f"pvc/{CLAIM}"), "the file system has waited 60 minutes", f"Restart pod {POD}")
    dump.stop_pod()
    said = explain(f"pvc/{CLAIM}")
    assert said["ok"] and not said["confirmed"]


@pytest.mark.parametrize(
    ("more", "age", "cause"),
    [
        ([lease(HOUR, RESIZER_LEASE)], 0, "The resizer of mock.csi.example.com does not run"),
        ([controller(f"--driver={DRIVER}")], 0, "has no csi-resizer container"),
        ([lease(0, RESIZER_LEASE)], HOUR, "no event says why"),
    ],
)
def test_a_resize_that_nobody_answers(dump, explain, more, age, cause):
    dump.grow(condition("Resizing", age=0))
    assert explain(f"pvc/{CLAIM}")["ok"]
    dump.grow(condition("Resizing", age=age))
    dump.add(*more)
    assert_stuck(explain(f"pvc/{CLAIM}"), cause)


@pytest.mark.parametrize(
    ("name", "driver", "status", "cause"),
    [
        ("silver", DRIVER, "Pending", "gold is not in the files"),
        ("gold", "other.example.com", "Pending", "is for the driver other.example.com"),
        ("gold", DRIVER, "Infeasible", "has failed: Infeasible"),
    ],
)
def test_a_change_of_attributes_that_cannot_end(dump, explain, name, driver, status, cause):
    dump.set("claim.spec.volumeAttributesClassName", "gold")
    dump.set("claim.status.modifyVolumeStatus", {"status": status, "targetVolumeAttributesClassName": "gold"})
    dump.add(named("VolumeAttributesClass", name, driverName=driver))
    assert_stuck(explain(f"pvc/{CLAIM}"), cause, "volumeAttributesClassName")


def test_a_failed_snapshot_is_the_one_cause_of_its_deleted_source_and_of_its_restore(dump, explain):
    source = {"apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": "nightly"}
    dump.stop_pod()
    dump.delete_claim("snapshot.storage.kubernetes.io/pvc-as-source-protection")
    dump.add(
        snapshot("nightly", CLAIM, error={"message": "the array is full"}),
        stored(objects.claim("copy", "late", dataSource=source), phase="Pending"),
        stored(objects.pod("reader", ["copy"]), phase="Pending"),
    )
    for question in (f"pvc/{CLAIM}", "pvc/copy", "pod/reader"):
        assert_stuck(explain(question), "VolumeSnapshot nightly has failed: the array is full")
    assert only_group(explain) == [f"pvc/{CLAIM}", "pvc/copy", "pod/reader", "vs/nightly"]


def clone(name, of, class_name="late", **more):
    source = {"kind": "PersistentVolumeClaim", "name": of}
    return stored(objects.claim(name, class_name, dataSource=source, **more), phase="Pending")


def test_a_deleted_claim_names_the_clone_that_holds_it_and_that_clones_error(dump, explain):
    dump.stop_pod()
    dump.delete_claim("provisioner.storage.kubernetes.io/cloning-protection")
    dump.add(trial := clone("trial", CLAIM, node="a-1"), warned(trial, "ProvisioningFailed", "the pool is busy"))
    assert_stuck(explain(f"pvc/{CLAIM}"), "Claim trial is stuck. Its last warning is ProvisioningFailed: the pool")
    assert only_group(explain) == [f"pvc/{CLAIM}", "pvc/trial"]


def test_a_clone_has_the_cause_of_its_stuck_source_and_a_ring_of_clones_ends(dump, explain):
    dump.add(stored(objects.claim("first", "typo"), phase="Pending"), clone("second", "first", node="a-1"))
    assert only_group(explain) == ["pvc/first", "pvc/second"]
    dump.add(clone("hen", "egg", node="a-1"), clone("egg", "hen", node="a-1"))
    assert_stuck(explain("pvc/hen"), "not Bound yet")


def test_a_volume_on_a_node_that_is_gone(dump, explain):
    dump.replace_pod(nodeName="a-1")
    dump.add(stored(attachment(VOLUME, "elm", attached=True), DAY))
    assert_stuck(explain(f"pod/{POD}"), "node elm, which is not in the files", "kubectl delete volumeattachment")
    dump.objects[-1]["status"]["detachError"] = {"message": "no such instance"}
    assert_stuck(explain(f"pod/{POD}"), "no such instance")
    assert only_group(explain) == [f"pv/{VOLUME}", f"pod/{POD}"]


def test_a_pod_has_the_cause_of_the_stuck_pod_that_holds_its_volume(dump, explain):
    dump.set("volume.spec.nodeAffinity", None)
    dump.set("node.status.conditions", [condition("Ready", "Unknown")])
    dump.add(stored(objects.pod("next", [CLAIM], nodeName="b-1"), phase="Pending"))
    assert_stuck(explain("pod/next"), f"Pod {POD} is stuck. Its node a-1 is unreachable", "machine is off")
    assert only_group(explain) == [f"pod/{POD}", "pod/next"]


def test_an_attachment_that_nobody_answers(dump, explain):
    dump.replace_pod(nodeName="a-1")
    dump.add(stored(attachment(VOLUME, "a-1"), HOUR), lease(HOUR, "external-attacher-leader-mock-csi-example-com"))
    assert_stuck(explain(f"pod/{POD}"), "The attacher of mock.csi.example.com does not run")
    dump.set("driver.metadata.name", "other.example.com")
    assert_stuck(explain(f"pod/{POD}"), "has no CSIDriver object", "attachRequired: false")
    assert only_group(explain) == [f"pv/{VOLUME}", f"pod/{POD}"]


def test_a_pod_that_does_not_start_names_the_node_plugin_that_crashes_on_its_node(dump, explain):
    registrar = {"name": "registrar", "args": [f"--kubelet-registration-path=/plugins/{DRIVER}/csi.sock"]}
    crashing = {"containerStatuses": [{"name": "driver", "state": {"waiting": {"reason": "CrashLoopBackOff"}}}]}
    owners = [{"kind": "DaemonSet", "name": "plugin"}]
    dump.replace_pod(nodeName="a-1")
    dump.add(named("DaemonSet", "plugin", APPS, spec={"template": {"spec": {"containers": [registrar]}}}))
    dump.add(stored(objects.pod("plugin-b", nodeName="b-1"), DAY, "Running", crashing, ownerReferences=owners))
    assert_stuck(explain(f"pod/{POD}"), "no event says why")
    dump.add(stored(objects.pod("plugin-a", nodeName="a-1"), DAY, "Running", crashing, ownerReferences=owners))
    assert_stuck(explain(f"pod/{POD}"), "pod plugin-a is in CrashLoopBackOff", "describe pod/plugin-a")


def test_an_ephemeral_volume_that_gets_no_claim_quotes_the_refusal(dump, explain):
    template = {"spec": objects.claim("", "late")["spec"]}
    waits = {"conditions": [condition("PodScheduled", "False", message="waiting for ephemeral volume controller")]}
    job = stored(objects.pod("job", volumes=[{"name": "tmp", "ephemeral": {"volumeClaimTemplate": template}}]))
    dump.add(stored(job, 0, "Pending", waits), warned(job, "FailedBinding", "exceeded quota: budget"))
    assert_stuck(explain("pod/job"), "exceeded quota: budget", "ResourceQuota")


def test_a_pv_that_is_not_deleted_names_its_secret_or_the_other_pv_of_its_disk(dump, explain):
    secret = "volume.kubernetes.io/provisioner-deletion-secret-"
    dump.release()
    dump.set("volume.metadata.annotations", {f"{secret}name": "login", f"{secret}namespace": "tenant"})
    dump.add(named("Namespace", APPS))
    assert_stuck(explain(f"pv/{VOLUME}"), "Secret tenant/login, whose namespace is not in the files")
    dump.add(volume("twin", phase="Available") | {"spec": {"csi": dump.volume["spec"]["csi"]}})
    assert_stuck(explain(f"pv/{VOLUME}"), "the PV twin refers to it too")


@pytest.mark.parametrize(("age", "is_told"), [(DAY, True), (5, False)], ids=["earlier claim's", "kept by a move"])
def test_a_claim_that_came_back_empty_is_told_of_its_released_pv(dump, explain, age, is_told):
    owner = {"namespace": APPS, "name": CLAIM, "uid": "earlier"}
    dump.add(stored(volume("former", claimRef=owner, persistentVolumeReclaimPolicy="Retain"), age, "Released"))
    for question in (f"pvc/{CLAIM}", f"pod/{POD}", "pv/former", "-A"):
        said = explain(question)
        assert said["ok"] and said["confirmed"] != is_told
        assert (f"`csi-provisioner rebind pvc/{CLAIM} pv/former -n {APPS}`" in " ".join(said["warnings"])) == is_told


def test_a_claim_that_rebind_has_given_a_disk_is_not_sent_to_an_older_one(dump, explain):
    owner = {"namespace": APPS, "name": CLAIM, "uid": "earlier"}
    dump.add(stored(volume("stale", claimRef=owner, persistentVolumeReclaimPolicy="Retain"), DAY, "Released"))
    assert not explain(f"pvc/{CLAIM}")["confirmed"]
    dump.volume["metadata"].setdefault("annotations", {})["csi-provisioner/former-name"] = "last"
    assert explain(f"pvc/{CLAIM}")["confirmed"]


def test_a_misspelt_driver_is_one_cause_for_every_class_and_binding_mode(dump, explain):
    typo = "mock.csi.exmaple.com"
    dump.add(objects.storage_class("one", typo, immediate=True), objects.storage_class("two", typo))
    dump.add(objects.claim("a", "one"), objects.claim("b", "two", node="a-1"), objects.claim("c", "two"))
    dump.add(objects.claim("d", "two"), *(objects.pod(name, [name]) for name in "abc"))
    [group] = explain("-A")["groups"]
    assert len(group["objects"]) == 7 and f"If {DRIVER} was meant" in group["wayOut"]


GUARDED = {"nodeSelectorTerms": [{"matchExpressions": [expression(ZONE, "c"), expression("key", operator="Exists")]}]}


@pytest.mark.parametrize(
    ("place", "remedy"),
    [
        (in_place(ZONE, "z"), f"`csi-provisioner move pvc/{CLAIM} -n {APPS}`"),
        (in_place(BETA_ZONE, "a"), f"kubectl label nodes -l {ZONE}=a {BETA_ZONE}=a"),
        (in_place(HOSTNAME, "elm"), "delete the claim and then its pod"),
        (in_place("topology.example.com/node", "elm"), "delete the claim and then its pod"),
        (GUARDED, f"Run the node plugin of {DRIVER} on node bare"),
    ],
)
def test_the_remedy_for_a_volume_out_of_reach_fits_the_reason(dump, explain, place, remedy):
    dump.replace_pod()
    dump.add(*objects.node("bare", {ZONE: "c"}, None))
    dump.set("volume.spec.nodeAffinity.required", place)
    assert_stuck(explain(f"pod/{POD}"), "which no node has", remedy)
    assert only_group(explain) == [f"pvc/{CLAIM}", f"pv/{VOLUME}", f"pod/{POD}"]


def held_for_move(dump):
    dump.claim["metadata"]["annotations"][REPAIR] = "move"
    dump.set("volume.spec.nodeAffinity.required", in_place(HELD, "yes"))


def between_two_pvs(dump):
    dump.claim["metadata"]["annotations"][REPAIR] = "rebind"
    dump.set("claim.status.phase", "Lost")
    dump.drop("PersistentVolume")


def held_for_conversion(dump):
    dump.set("volume.metadata.annotations", {OLD_CONVERSION: '{"stage":"Held"}'})
    dump.set("volume.metadata.labels", {"topology.kubernetes.io/region": OLD_HOLD_REGION})


@pytest.mark.parametrize(
    ("stage", "command"),
    [(held_for_move, "move"), (between_two_pvs, "rebind"), (held_for_conversion, "upgrade-volumes")],
)
def test_a_repair_in_progress_names_the_command_that_ends_it(dump, explain, stage, command):
    dump.replace_pod()
    stage(dump)
    for question in (f"pvc/{CLAIM}", f"pod/{POD}"):
        assert_stuck(explain(question), "is under way", f"`csi-provisioner {command} pvc/{CLAIM} -n {APPS}")
    assert {f"pvc/{CLAIM}", f"pod/{POD}"} <= set(only_group(explain))


def test_a_copied_claim_that_is_marked_as_bound_is_lost(dump, explain):
    dump.add(objects.claim("copy", "late", metadata={"annotations": dump.claim["metadata"]["annotations"]}))
    assert_stuck(explain("pvc/copy"), "bind-completed", "Remove that annotation")


def test_a_driver_mounts_only_in_the_modes_of_its_csidriver(dump, explain):
    dump.add(objects.pod("inline", volumes=[{"name": "share", "csi": {"driver": DRIVER}}]))
    assert_stuck(explain("pod/inline"), "lacks Ephemeral")
    dump.set("driver.spec.volumeLifecycleModes", ["Ephemeral"])
    dump.replace_pod()
    dump.add(objects.pod("inline", volumes=[{"name": "share", "csi": {"driver": DRIVER}}]))
    assert explain("pod/inline")["confirmed"]
    assert_stuck(explain(f"pod/{POD}"), "lacks Persistent")


def test_a_node_without_the_driver_is_no_danger_if_the_scheduler_keeps_pods_off_it(dump, explain):
    dump.add(*objects.node("bare", {ZONE: "a"}, None), objects.claim("new", "late"), objects.pod("new", ["new"]))
    assert "not registered on node bare" in " ".join(explain("pod/new")["warnings"])
    dump.set("driver.spec.preventPodSchedulingIfMissing", True)
    assert explain("pod/new")["confirmed"]


def test_a_copy_of_a_class_without_a_csi_driver_may_be_empty(dump, explain):
    dump.add(objects.storage_class("dirs", "example.com/dirs", immediate=True), clone("copy", CLAIM, "dirs"))
    assert "may be empty" in " ".join(explain("pvc/copy")["warnings"])


def test_a_deleted_claim_has_the_cause_of_the_pod_that_does_not_end(dump, explain):
    dump.delete_claim("kubernetes.io/pvc-protection")
    dump.pod["metadata"] |= {"deletionTimestamp": ago(HOUR), "finalizers": ["example.com/hold"]}
    assert only_group(explain) == [f"pvc/{CLAIM}", f"pod/{POD}"]


@pytest.mark.parametrize(("age", "is_stuck"), [(60, False), (HOUR, True)])
def test_a_resize_that_nobody_takes_up_is_stuck_once_its_event_is_old(dump, explain, age, is_stuck):
    dump.grow()
    asked = warned(dump.claim, "ExternalExpanding", "waiting for an external controller") | {"type": "Normal"}
    asked["metadata"]["creationTimestamp"] = ago(age)
    dump.add(asked)
    said = explain(f"pvc/{CLAIM}")
    assert (not said["ok"], "No resizer has taken it up" in said["summary"]) == (is_stuck, is_stuck)


def test_a_resize_that_stops_after_the_pv_has_grown_is_stuck(dump, explain):
    dump.grow(condition("Resizing", age=HOUR))
    dump.set("volume.spec.capacity.storage", "5Gi")
    assert_stuck(explain(f"pvc/{CLAIM}"), "The resizer has been at work on it")


def test_a_file_system_that_does_not_follow_its_disk_is_stuck_without_any_condition(dump, explain):
    dump.grow()
    dump.set("volume.spec.capacity.storage", "5Gi")
    asked = warned(dump.claim, "ExternalExpanding", "waiting for an external controller") | {"type": "Normal"}
    asked["metadata"]["creationTimestamp"] = ago(HOUR)
    dump.add(asked)
    assert_stuck(explain(f"pvc/{CLAIM}"), "the file system has waited")


def test_a_claim_that_waits_in_silence_names_its_data_source(dump, explain):
    source = {"apiGroup": "example.com", "kind": "Image", "name": "base"}
    dump.add(stored(objects.claim("root", "late", node="a-1", dataSourceRef=source), HOUR, "Pending"))
    assert_stuck(explain("pvc/root"), "Its data source is the Image base")


def test_a_pending_modification_shows_that_its_class_is_missing(dump, explain):
    dump.set("claim.spec.volumeAttributesClassName", "gold")
    dump.set("claim.status.modifyVolumeStatus", {"status": "Pending", "targetVolumeAttributesClassName": "gold"})
    assert_stuck(explain(f"pvc/{CLAIM}"), "The VolumeAttributesClass gold is not in the files")


def test_a_mount_error_is_the_cause_for_pod_and_claim_although_a_timeout_follows_it(dump, explain):
    dump.replace_pod(nodeName="a-1")
    error = warned(dump.pod, "FailedMount", f'MountVolume.MountDevice failed for volume "{VOLUME}": bad superblock')
    timeout = warned(dump.pod, "FailedMount", "Unable to attach or mount volumes: timed out waiting for it", age=1)
    timeout["metadata"] |= {"name": "later", "uid": "later"}
    dump.add(error, timeout)
    for question in (f"pod/{POD}", f"pvc/{CLAIM}"):
        assert_stuck(explain(question), "bad superblock")


def test_a_snapshot_is_judged_although_no_claim_waits_for_it(dump, explain):
    dump.add(nightly := snapshot("nightly", CLAIM, readyToUse=True, boundVolumeSnapshotContentName="content"))
    assert explain("-A")["confirmed"] and explain("vs/nightly")["confirmed"]
    nightly["status"]["readyToUse"] = False
    assert explain("-A")["ok"] and "not ready to use" in explain("-A")["warnings"][0]
    nightly["status"]["error"] = {"message": "the array is full"}
    assert only_group(explain) == ["vs/nightly"]
    assert "the array is full" in explain(f"pvc/{CLAIM}")["warnings"][0]
    nightly["status"] = {"readyToUse": True}
    nightly["metadata"] |= {"deletionTimestamp": ago(HOUR), "finalizers": ["example.com/moon"]}
    assert "example.com/moon" in explain("vs/nightly")["groups"][0]["cause"]


def test_finished_snapshots_are_named_where_they_hold_up_a_deletion(dump, explain):
    dump.stop_pod()
    dump.add(snapshot("nightly", CLAIM, readyToUse=True))
    dump.delete_claim("snapshot.storage.kubernetes.io/pvc-as-source-protection")
    assert_stuck(explain(f"pvc/{CLAIM}"), "VolumeSnapshot nightly", "Retain")
    dump.release()
    dump.add(warned(dump.volume, "VolumeFailedDelete", "the volume has snapshots"))
    assert_stuck(explain(f"pv/{VOLUME}"), "VolumeSnapshot nightly", "Retain")


def test_a_deployment_whose_pods_are_refused_is_stuck(dump, explain):
    refusal = condition("ReplicaFailure", message='pods "web-1" is forbidden: exceeded quota: budget')
    dump.add(web := stored(deployment("web", 1, [CLAIM]), status={"conditions": [refusal]}))
    assert only_group(explain) == ["deploy/web"]
    assert "ResourceQuota" in explain("deploy/web")["groups"][0]["wayOut"]
    web["status"] = {"readyReplicas": 0}
    assert explain("-A")["ok"] and not explain("-A")["confirmed"]
    web["status"] = {"readyReplicas": 1}
    assert explain("-A")["confirmed"]


def test_a_warning_of_any_kind_withholds_the_tick_if_it_concerns_volumes(dump, explain):
    database = stored(named("Database", "orders", APPS, apiVersion="example.com/v1"))
    dump.add(warned(database, "SlowQuery", "an index is missing"))
    assert explain("-A")["confirmed"]
    dump.add(warned(database, "FailedCreate", "persistentvolumeclaims is forbidden"))
    assert "Database apps/orders has the warning FailedCreate" in explain("-A")["warnings"][0]


def test_an_attachment_that_has_outlived_its_pv_withholds_the_tick(dump, tmp_path):
    dump.add(attachment("ghost", "a-1", detachError={"message": "no such PV"}))
    said = run("explain", "-A", "-f", saved(tmp_path, dump.objects), "-o", "json").json
    assert not said["confirmed"] and "PV ghost, which is not in the files: no such PV" in said["warnings"][0]


def test_a_terminating_namespace_and_a_full_node_withhold_the_tick(dump, explain):
    dump.set("node.status.conditions", condition("DiskPressure"))
    assert "DiskPressure" in explain(f"pod/{POD}")["warnings"][0]
    dump.add(stored(named("Namespace", APPS), deletionTimestamp=ago(5)))
    assert "Terminating" in explain(f"pvc/{CLAIM}")["warnings"][0]
