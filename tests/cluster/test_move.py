"""move and rebind under their shipped permissions, with the real controllers and scheduler, a sidecar and the mock.

No kubelet runs, so a test that needs a VolumeAttachment makes it itself.
"""

import shlex
import signal

import pytest
from csi_provisioner_drivers.spec import Status
from grpc import StatusCode

from provisioner.devcluster import objects
from provisioner.devcluster.moving import pods_become_ready, snapshot_class, start_snapshotter
from provisioner.devcluster.objects import DRIVER_ZONE, named
from provisioner.repair.replace.records import NAMESPACE
from provisioner.volumes.repairs import HELD, REPAIR
from tests.harness import affinity, eventually
from tests.harness.labelling import node_of
from tests.harness.moving import Repairs

PV, CLAIM, DATA = "PersistentVolume", "PersistentVolumeClaim", "data-db-0"
MOVE = ("move", "sts/db", "--to-zone=b", "--apply")


@pytest.fixture
def repairs(cluster, api, workspace, crds, driver, start_sidecar, controller_manager, scheduler):
    """Both classes retain, so that whatever the commands do not clean up stays to be seen."""
    crds.install("VolumeSnapshot", "VolumeSnapshotContent", "VolumeSnapshotClass")
    start_sidecar(driver)
    start_snapshotter(cluster, workspace, driver.socket)
    classes = [objects.storage_class("fast"), objects.storage_class("kept", reclaimPolicy="Retain")]
    api.create_all([*objects.zonal_nodes(["a", "b"]), *classes, snapshot_class("snap", policy="Retain")])
    made = Repairs(cluster, workspace)
    with pods_become_ready(api):
        yield made
    assert made.forbidden() == []


def start_db(api, replicas=1):
    """Returns the PV of the first replica. All are in zone a, and ready."""
    api.create_all(objects.claim(f"data-db-{number}", "fast", node="a-1") for number in range(replicas))
    api.create(objects.stateful_set("db", "fast", replicas))
    for number in range(replicas):
        api.wait("Pod", f"db-{number}", lambda pod: pod["status"]["phase"] == "Running")
    return volume_of(api)


def volume_of(api, claim=DATA):
    return api.get(PV, api.wait(CLAIM, claim, lambda each: each["status"]["phase"] == "Bound")["spec"]["volumeName"])


def handle(pv):
    return pv["spec"]["csi"]["volumeHandle"]


def policy(pv):
    return pv["spec"]["persistentVolumeReclaimPolicy"]


def assert_tidy(api, driver, disks):
    """Each of so many disks has one PV, and nothing else of the command's is left."""

    def check():
        volumes, claims = api.list(PV), api.list(CLAIM)
        assert sorted(map(handle, volumes)) == sorted(disk.id for disk in driver.disks())
        assert (len(volumes), driver.snapshots(), api.list("Secret", NAMESPACE)) == (disks, [], [])
        assert api.list("VolumeSnapshot") == api.list("VolumeSnapshotContent") == []
        assert not [each for each in volumes + claims if REPAIR in each["metadata"].get("annotations", {})]
        return not [claim for claim in claims if claim["metadata"]["name"].startswith("move-")]

    eventually(check)


def test_a_stateful_set_moves_one_pod_at_a_time_after_its_disks_are_detached_and_can_go_back(api, repairs, driver):
    old, uid = start_db(api, 2), api.get(CLAIM, DATA)["metadata"]["uid"]
    source = {"persistentVolumeName": old["metadata"]["name"]}
    api.create(named("VolumeAttachment", "db", spec={"attacher": objects.DRIVER, "nodeName": "a-1", "source": source}))
    running = repairs.start(*MOVE)
    eventually(lambda: "still attached to node a-1" in running.log)
    assert len(driver.calls("CreateSnapshot")) == 1
    assert api.get("Pod", "db-1")["status"]["phase"] == "Running"
    api.delete("VolumeAttachment", "db")
    assert running.wait(60) == 0

    new = volume_of(api)
    assert (affinity(new), policy(new), new["spec"]["claimRef"]["uid"]) == ([{DRIVER_ZONE: ["b"]}], "Delete", uid)
    assert [node_of(api, pod) for pod in ("db-0", "db-1")] == ["b-1", "b-1"]
    assert_tidy(api, driver, 4)
    assert [group["status"] for group in repairs.run(*MOVE)] == ["unchanged"] * 2

    way_back = next(shlex.split(line)[1:] for line in running.log.splitlines() if f"rebind pvc/{DATA}" in line)
    [back] = repairs.run(*way_back)
    assert (handle(volume_of(api)), node_of(api, "db-0")) == (handle(old), "a-1")
    kept = api.wait(PV, back["claims"][0]["keptVolume"], lambda pv: pv["status"]["phase"] == "Released")
    assert (handle(kept), policy(kept)) == (handle(new), "Retain")
    assert [group["status"] for group in repairs.run(*way_back)] == ["unchanged"]
    assert_tidy(api, driver, 4)


def test_killed_at_each_stage_it_goes_on_and_a_second_command_is_refused(api, repairs, driver, proxy):
    old = start_db(api)
    points = [
        ("create", "volumesnapshots", lambda call: "-first" in call.body, True),
        ("update", "persistentvolumes", lambda call: "deletionTimestamp" in call.body, True),
        ("patch", "persistentvolumes", lambda call: "Retain" in call.body, True),
        ("update", "persistentvolumes", lambda call: "deletionTimestamp" in call.body and HELD in call.body, True),
        ("delete", "volumesnapshots", lambda call: True, False),
    ]
    for number, (verb, resource, when, after) in enumerate(points):
        rule = proxy.hold(verb, resource, when=when, after=after)
        running = repairs.start(*MOVE, proxy=proxy)
        rule.wait()
        if number == 1:
            assert "Another command is changing PVs: move on" in repairs.run(*MOVE, status=1)
        running.kill()
        rule.drop()
    [refused] = repairs.run("move", "sts/db", "--to-zone=a", "--apply", status=1)
    finish = shlex.split(refused["remedy"].split("`")[1])[1:]
    assert [group["status"] for group in repairs.run(*finish)] == ["done"]
    assert (node_of(api, "db-0"), policy(volume_of(api))) == ("b-1", "Delete")
    assert handle(old) in [disk.id for disk in driver.disks()]
    assert_tidy(api, driver, 2)


def test_a_copy_in_the_wrong_zone_is_deleted_and_the_pod_comes_back_on_its_disk(api, repairs, driver):
    def restore_in_zone_a(method, request, proceed):
        if method == "CreateVolume" and request.HasField("volume_content_source"):
            request.accessibility_requirements.preferred[0].segments[DRIVER_ZONE] = "a"
        return proceed()

    old, driver.hook = start_db(api), restore_in_zone_a
    [group] = repairs.run(*MOVE, "--class=kept", status=1)
    assert (group["status"], "where node b-1 cannot reach it" in group["cause"]) == ("undone", True)
    assert (volume_of(api)["spec"], node_of(api, "db-0")) == (old["spec"], "a-1")
    assert_tidy(api, driver, 1)


def test_a_budget_and_a_signal_each_end_a_move_with_everything_as_it_was(api, repairs, driver):
    def fail_snapshots(method, request, proceed):
        if method == "CreateSnapshot" and "nodeName" not in (api.get("Pod", "db-0") or {"spec": {}})["spec"]:
            raise Status(StatusCode.INTERNAL, "the back end is full")
        return proceed()

    old, pod = start_db(api), api.get("Pod", "db-0")
    spec = {"selector": {"matchLabels": {"app": "db"}}, "minAvailable": 1}
    counted = {"observedGeneration": 1, "disruptionsAllowed": 0, "currentHealthy": 1, "desiredHealthy": 1}
    api.create(named("PodDisruptionBudget", "db", objects.APPS, spec=spec, status=counted | {"expectedPods": 1}))
    running = repairs.start(*MOVE)
    eventually(lambda: "PodDisruptionBudget does not allow the eviction of pod db-0" in running.log)
    running.signal(signal.SIGTERM)
    assert (running.wait(), "1 claim undone" in running.log) == (143, True)
    assert volume_of(api)["metadata"]["uid"] == old["metadata"]["uid"]
    assert api.get("Pod", "db-0")["metadata"]["uid"] == pod["metadata"]["uid"]

    api.delete("PodDisruptionBudget", "db")
    driver.hook = fail_snapshots
    running = repairs.start(*MOVE)
    eventually(lambda: "the back end is full" in running.log)
    running.signal(signal.SIGTERM)
    assert running.wait() == 143
    assert (volume_of(api)["spec"], node_of(api, "db-0")) == (old["spec"], "a-1")
    assert_tidy(api, driver, 1)


def test_a_claim_that_is_deleted_in_mid_move_leaves_its_disks(api, repairs, driver, proxy):
    """One goes before the commit, and one after it, while the command is dead."""
    api.create_all(objects.claim(name, "fast", node="a-1") for name in ("early", "late"))
    old = {name: handle(volume_of(api, name)) for name in ("early", "late")}

    def before_commit(_):  # A snapshot is first created as a dry run.
        return any(HELD in str(pv["spec"].get("nodeAffinity")) for pv in api.list(PV))

    def after_commit(_):
        return any("-kept-" in pv["metadata"]["name"] for pv in api.list(PV))

    points = {"early": ("volumesnapshots", before_commit), "late": ("persistentvolumes", after_commit)}
    for name, (resource, when) in points.items():
        move = ("move", f"pvc/{name}", "--to-zone=b", "--apply")
        rule = proxy.hold("create", resource, when=when)
        running = repairs.start(*move, proxy=proxy)
        rule.wait()
        running.kill()
        rule.drop()
        api.delete(CLAIM, name)
        api.wait_gone(CLAIM, name)
        [group] = repairs.run(*move, status=int(name == "early"))
        assert f"Claim {name} was deleted meanwhile" in " ".join(group["notes"])
    assert_tidy(api, driver, 3)
    assert {policy(pv) for pv in api.list(PV)} == {"Retain"}
    assert set(old.values()) < {disk.id for disk in driver.disks()}


def test_a_released_volume_goes_only_to_the_claim_that_is_named(api, repairs, driver):
    names = ("absent", "pending")
    api.create_all(objects.claim(name, "kept", node="a-1") for name in names)
    old = {name: volume_of(api, name)["metadata"]["name"] for name in names}
    for name in names:
        api.delete(CLAIM, name)
        api.wait(PV, old[name], lambda pv: pv["status"]["phase"] == "Released")
    api.create_all([objects.claim("pending", "fast"), objects.claim("stranger", "kept", volumeName=old["absent"])])
    pairs = [word for name in names for word in (f"pvc/{name}", f"pv/{old[name]}")]
    assert [group["status"] for group in repairs.run("rebind", *pairs, "--apply")] == ["done", "done"]
    assert {name: volume_of(api, name)["metadata"]["name"] for name in names} == old
    assert api.get(CLAIM, "stranger")["status"]["phase"] == "Pending"
    assert_tidy(api, driver, 2)
