import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from csi_provisioner_drivers.mock import CAPABILITIES, Config, Fault, MockDriver, Status

from tests.drivers.client import GIB, MANY_NODES, ONE_NODE, fails, from_snapshot, segments, until

ZONE, RACK, NODE = Config().zone_key, Config().rack_key, Config().node_key
PLACES = [{ZONE: zone, RACK: rack, NODE: f"{zone}-{rack}"} for zone in "abc" for rack in ("r1", "r2")]


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ({}, [PLACES[3]]),
        ({"scope": "local"}, [{NODE: "b-r2"}]),
        ({"scope": "rack"}, [{ZONE: "b", RACK: "r2"}]),
        ({"scope": "zonal"}, [{ZONE: "b"}]),
        ({"scope": "regional"}, [{ZONE: "b"}, {ZONE: "a"}]),
        ({"scope": "zonal", "zone": "c"}, [{ZONE: "c"}]),
        ({"scope": "regional", "zones": "c, b"}, [{ZONE: "b"}, {ZONE: "c"}]),
    ],
)
def test_scope_and_zone_parameters_decide_the_reach(mock, parameters, expected):
    _, client = mock()
    assert segments(client.create(requisite=PLACES, preferred=[PLACES[3]], parameters=parameters)) == expected


@pytest.mark.parametrize(
    ("parameters", "saying"),
    [
        ({"scope": "regional"}, "needs 2 zones"),
        ({"scope": "local"}, NODE),
        ({"scope": "global"}, "'global'"),
        ({"zone": "z"}, "'z'"),
        ({"zone": "a", "zones": "a"}, "both"),
    ],
)
def test_a_class_that_cannot_work_is_invalid(mock, parameters, saying):
    _, client = mock(zones=["a", "b"])
    with fails("INVALID_ARGUMENT", saying):
        client.create(requisite=[{ZONE: "a", RACK: "r1"}, {ZONE: "a", RACK: "r2"}], parameters=parameters)


def test_any_segment_is_taken_from_thousands(mock):
    _, client = mock()
    places = [{"host": f"node-{n}"} for n in range(5000)]
    assert segments(client.create(requisite=places, preferred=places[4000:] + places[:4000])) == [{"host": "node-4000"}]


def test_without_a_requirement_the_configured_places_are_used(mock):
    driver, client = mock(zones=["a", "b"], racks=["r1"], pools={"a/r1": 0})
    assert segments(client.create()) == [{ZONE: "b", RACK: "r1"}]
    driver.config.zones = driver.config.racks = ()
    assert segments(client.create("anywhere")) == []


def test_without_topology_nothing_names_a_place(mock):
    _, client = mock(topology=False, zones=["a"])
    assert len(client.GetPluginCapabilities().capabilities) == 1
    assert segments(client.create()) == []
    assert not client.NodeGetInfo().HasField("accessible_topology")
    with fails("INVALID_ARGUMENT"):
        client.create("placed", requisite=PLACES)


def test_pools_fill_up_and_are_freed(mock):
    _, client = mock(zones=["a", "b"], capacity=3 * GIB, pools={"a": 2 * GIB})
    zones = [{ZONE: "a"}, {ZONE: "b"}]

    def free():
        places = [*zones, {ZONE: "z"}, {}]
        return [client.GetCapacity(accessible_topology={"segments": each}).available_capacity / GIB for each in places]

    regional = client.create("both", requisite=zones, parameters={"scope": "regional"})
    assert free() == [1, 2, 0, 3]
    assert client.GetCapacity().maximum_volume_size.value == 2 * GIB
    assert segments(client.create("spills", 2 * GIB, requisite=zones)) == [{ZONE: "b"}]
    with fails("RESOURCE_EXHAUSTED", "a, b"):
        client.create("late", 2 * GIB, requisite=zones)
    client.DeleteVolume(volume_id=regional.volume_id)
    assert free() == [2, 1, 0, 3]


def test_a_per_node_driver_serves_its_own_node_only(mock):
    _, client = mock(per_node=True, node_id="n1", node_zone="a", pools={"n1": 2 * GIB})
    own = {ZONE: "a", NODE: "n1"}
    assert dict(client.NodeGetInfo().accessible_topology.segments) == own
    with fails("RESOURCE_EXHAUSTED"):
        client.create(requisite=[{ZONE: "a", NODE: "n2"}])
    assert segments(client.create()) == [own]
    assert client.GetCapacity(accessible_topology={"segments": own}).available_capacity == GIB


def test_seeded_disks_and_snapshots_can_be_copied(mock):
    driver, client = mock()
    driver.add_disk("old", 2 * GIB)
    driver.add_snapshot("kept", 3 * GIB)
    assert client.create("clone", volume_content_source={"volume": {"volume_id": "old"}}).capacity_bytes == 2 * GIB
    assert client.create("restore", volume_content_source=from_snapshot("kept")).capacity_bytes == 3 * GIB
    assert [(disk.source_volume, disk.source_snapshot) for disk in driver.disks()[1:]] == [("old", ""), ("", "kept")]
    with fails("NOT_FOUND"):
        client.create(volume_content_source={"volume": {"volume_id": "gone"}})


def test_mutable_parameters_are_merged_and_checked(mock):
    driver, client = mock()
    volume = client.create(mutable_parameters={"iops": "1", "tier": "slow"})
    client.ControllerModifyVolume(volume_id=volume.volume_id, mutable_parameters={"iops": "2"})
    with fails("INVALID_ARGUMENT", "colour"):
        client.ControllerModifyVolume(volume_id=volume.volume_id, mutable_parameters={"colour": "red"})
    with fails("NOT_FOUND"):
        client.ControllerModifyVolume(volume_id="gone", mutable_parameters={"iops": "2"})
    assert driver.disks()[0].mutable_parameters == {"iops": "2", "tier": "slow"}


def test_what_is_not_advertised_is_refused(mock):
    driver, client = mock(capabilities=CAPABILITIES - {"GET_CAPACITY", "CLONE_VOLUME", "MODIFY_VOLUME"})
    driver.add_disk("old")
    assert len(client.ControllerGetCapabilities().capabilities) == len(CAPABILITIES) - 3
    with fails("UNIMPLEMENTED"):
        client.GetCapacity()
    with fails("INVALID_ARGUMENT", "CLONE_VOLUME"):
        client.create(volume_content_source={"volume": {"volume_id": "old"}})
    with fails("INVALID_ARGUMENT", "MODIFY_VOLUME"):
        client.create(mutable_parameters={"iops": "1"})


def test_only_a_shared_volume_attaches_twice(mock):
    driver, client = mock(nodes=["*"])
    volume = client.create()
    for node in ("one", "two"):
        client.attach(volume, node, MANY_NODES)
    with fails("ALREADY_EXISTS"):
        client.attach(volume, "one", MANY_NODES, readonly=True)
    with fails("FAILED_PRECONDITION"):
        client.attach(volume, "three")
    assert list(driver.disks()[0].attachments) == ["one", "two"]


def test_required_secrets_are_checked_and_never_stored(mock, tmp_path):
    _, client = mock(secrets={"key": "hunter2"}, state_file=tmp_path / "state")
    for secrets in ({}, {"key": "wrong"}):
        with fails("UNAUTHENTICATED", "'key'"):
            client.create(secrets=secrets)
    assert client.volume_ids() == []
    assert client.create(secrets={"key": "hunter2"}).volume_id in (tmp_path / "state").read_text()
    assert "hunter2" not in (tmp_path / "state").read_text()


def test_faults_come_in_order_and_run_out(mock):
    lost = Fault("CreateVolume", grpc.StatusCode.UNAVAILABLE, 1, after=True)
    driver, client = mock(faults=[Fault("CreateVolume", grpc.StatusCode.INTERNAL, 1), lost])
    for code, disks in (("INTERNAL", 0), ("UNAVAILABLE", 1)):
        with fails(code):
            client.create()
        assert len(driver.disks()) == disks
    assert client.create().volume_id == driver.disks()[0].id


def test_a_hook_can_edit_or_lose_a_reply(mock):
    def hook(method, request, proceed):
        reply = proceed()
        if request.name == "lost":
            raise Status(grpc.StatusCode.ABORTED, method)
        reply.volume.capacity_bytes = 7
        return reply

    driver, client = mock()
    driver.hook = hook
    assert client.create().capacity_bytes == 7
    with fails("ABORTED", "CreateVolume"):
        client.create("lost")
    assert [disk.size for disk in driver.disks()] == [GIB, GIB]


def test_blocked_calls_hold_up_neither_others_nor_a_restart(mock, csi_socket):
    release, waiting = threading.Event(), []

    def hook(method, request, proceed):
        if method == "CreateVolume":
            waiting.append(request.name)
            release.wait(30)
        return proceed()

    driver, client = mock()
    driver.hook = hook
    calls = [client.begin("CreateVolume", name=str(n), volume_capabilities=[ONE_NODE]) for n in range(200)]
    until(lambda: len(waiting) == 200)
    assert client.volume_ids() == []
    driver.stop()
    assert {call.code() for call in calls} == {grpc.StatusCode.UNAVAILABLE}
    release.set()
    driver.start(csi_socket)
    until(lambda: len(client.volume_ids()) == 200)


def test_a_change_that_cannot_be_saved_does_not_happen(mock, tmp_path):
    driver, client = mock(state_file=tmp_path / "state")
    kept = client.create()
    (tmp_path / "state.new").mkdir()
    with fails("INTERNAL", "state file"):
        client.create("other")
    with fails("INTERNAL", "state file"):
        client.DeleteVolume(volume_id=kept.volume_id)
    assert [disk.id for disk in driver.disks()] == [kept.volume_id]


def test_publishing_makes_the_target_and_unpublishing_removes_it(mock, tmp_path):
    _, client = mock()
    at = {"volume_id": client.create().volume_id, "target_path": str(tmp_path / "target")}
    for _ in range(2):
        client.NodePublishVolume(**at, volume_capability=ONE_NODE)
    (tmp_path / "target/data").touch()
    with fails("ALREADY_EXISTS"):
        client.NodePublishVolume(**at, volume_capability=ONE_NODE, readonly=True)
    with fails("FAILED_PRECONDITION"):
        client.NodePublishVolume(**at | {"target_path": str(tmp_path / "second")}, volume_capability=ONE_NODE)
    with fails("NOT_FOUND"):
        client.NodePublishVolume(**at | {"volume_id": "gone"}, volume_capability=ONE_NODE)
    for _ in range(2):
        client.NodeUnpublishVolume(**at)
    assert list(tmp_path.iterdir()) == []


def test_a_folder_with_files_of_its_own_is_never_taken_or_removed(mock, tmp_path):
    _, client = mock(node_only=True)
    (tmp_path / "precious").touch()
    with fails("FAILED_PRECONDITION", "not empty"):
        client.NodePublishVolume(volume_id="any", target_path=str(tmp_path), volume_capability=ONE_NODE)
    client.NodeUnpublishVolume(volume_id="any", target_path=str(tmp_path))
    assert (tmp_path / "precious").exists()


def test_drivers_with_one_state_file_share_their_disks(mock, tmp_path):
    _, client = mock(state_file=tmp_path / "state", capacity=3 * GIB)
    replica = MockDriver(Config(state_file=tmp_path / "state"))
    made = client.create("first")
    replica.add_disk("second")
    assert [disk.id for disk in replica.disks()] == [made.volume_id, "second"]
    assert client.create("second").volume_id == "second"
    assert client.GetCapacity().available_capacity == GIB

    with ThreadPoolExecutor(2) as pool:
        for number in range(40):
            pool.submit(client.snapshot, client.create("second"), f"snapshot-{number}")
            pool.submit(replica.add_snapshot, f"seeded-{number}")
    assert len(replica.snapshots()) == 80


def test_a_restarted_node_driver_still_removes_what_it_published(mock, tmp_path):
    settings = {"node_only": True, "state_file": tmp_path / "state"}
    at = {"volume_id": "any", "target_path": str(tmp_path / "target")}
    driver, client = mock(**settings)
    client.NodePublishVolume(**at, volume_capability=ONE_NODE)
    (tmp_path / "target/data").touch()
    driver.stop()
    _, client = mock(**settings)
    client.NodeUnpublishVolume(**at)
    assert not (tmp_path / "target").exists()


def test_deleting_a_volume_removes_its_files_and_no_others(mock, tmp_path):
    driver, client = mock(data_dir=tmp_path / "data")
    deleted, kept = client.create("deleted").volume_id, client.create("kept").volume_id
    for volume_id in (deleted, kept):
        (tmp_path / "data" / volume_id / "folder").mkdir(parents=True)
    for volume_id in (deleted, driver.add_disk("..").id, driver.add_disk(f"../data/{kept}").id):
        client.DeleteVolume(volume_id=volume_id)
    assert [path.name for path in (tmp_path / "data").iterdir()] == [kept]


def test_a_failed_mount_says_why_and_leaves_the_volume_free(mock, tmp_path, monkeypatch):
    """Mounts that work need root, and are tested under a kubelet, in tests/e2e."""
    (tmp_path / "mount").write_text("#!/bin/sh\necho 'mount: permission denied.' >&2\nexit 32\n")
    (tmp_path / "mount").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    _, client = mock(node_only=True, data_dir=tmp_path / "data")
    for target in ("first", "second"):
        with fails("INTERNAL", "permission denied. With --data-dir, the driver needs a privileged container"):
            client.NodePublishVolume(volume_id="any", target_path=str(tmp_path / target), volume_capability=ONE_NODE)


def test_with_a_data_dir_a_restore_has_the_files_of_its_snapshot(mock, tmp_path):
    _, client = mock(data_dir=tmp_path / "data")
    source = client.create("source")
    file = tmp_path / "data" / source.volume_id / "file"
    file.parent.mkdir(parents=True)
    file.write_text("before")
    snapshot = client.snapshot(source, "copy")
    file.write_text("after")
    restored = client.create("restore", volume_content_source=from_snapshot(snapshot.snapshot_id))
    assert (tmp_path / "data" / restored.volume_id / "file").read_text() == "before"
