"""The sidecar, the EBS driver, moto and the real scheduler together. Each test ends by comparing EC2 with the PVs."""

from contextlib import closing

import pytest

from provisioner.devcluster import objects
from provisioner.devcluster.client import identity
from provisioner.devcluster.moving import snapshot_class, start_snapshotter
from provisioner.devcluster.objects import ZONE, named
from provisioner.devcluster.processes import Workspace, accepts, python_command
from provisioner.devcluster.tap import Tap
from provisioner.topology.segments import REGION
from tests.harness import affinity, eventually, stays
from tests.harness.manifests import SCRIPTS, Pod, install
from tests.harness.moving import Repairs

EBS = "ebs.csi.aws.com"
EBS_ZONE = "topology.ebs.csi.aws.com/zone"
A, B, C = ZONES = ["us-east-1a", "us-east-1b", "us-east-1c"]
CLAIM = "PersistentVolumeClaim"


@pytest.fixture(autouse=True)
def nodes(api, controller_manager, scheduler):
    """One per zone, with the three keys that AWS's node plugin registers."""
    for zone in ZONES:
        labels = {EBS_ZONE: zone, ZONE: zone, "kubernetes.io/os": "linux"}
        node, registration = objects.node(zone, labels | {REGION: "us-east-1"}, list(labels), EBS)
        registration["metadata"]["annotations"] = {
            "storage.alpha.kubernetes.io/migrated-plugins": "kubernetes.io/aws-ebs"
        }
        api.create_all([node, registration])


@pytest.fixture(scope="module")
def running_driver(moto_server):
    with Workspace() as workspace:
        socket = workspace.folder / "ebs.sock"
        command = [*python_command(SCRIPTS["csi-ebs-driver"]), f"--endpoint=unix://{socket}"]
        workspace.child("ebs-driver", command, moto_server.env, lambda: accepts(socket)).start()
        yield socket


@pytest.fixture
def ebs(moto, running_driver):
    """The driver's socket, with nothing in EC2."""
    return running_driver


@pytest.fixture
def sidecar(ebs, start_sidecar):
    return start_sidecar(ebs)


def handle(pv):
    source = pv["spec"].get("csi", {}).get("volumeHandle") or pv["spec"]["awsElasticBlockStore"]["volumeID"]
    return source.rpartition("/")[2]


def agreed(api, moto, count):
    """EC2's volumes by id, once they are exactly the PVs' volumes, in the PVs' zones and of their sizes."""

    def check():
        volumes = {volume["VolumeId"]: volume for volume in moto.volumes()}
        in_ec2 = [(key, [[each["AvailabilityZone"]]], f"{each['Size']}Gi") for key, each in volumes.items()]
        pvs = [
            (handle(pv), [term[ZONE] for term in affinity(pv)], pv["spec"]["capacity"]["storage"])
            for pv in api.list("PersistentVolume")
        ]
        assert sorted(in_ec2) == sorted(pvs)
        assert len(pvs) == count
        return [volumes]

    return eventually(check, what="EC2 and the PVs to agree")[0]


def zone_of(api, pod):
    return api.wait("Pod", pod, lambda each: each["spec"]["nodeName"])["spec"]["nodeName"]


def pv_of(api, claim):
    bound = api.wait(CLAIM, claim, lambda each: each["status"]["phase"] == "Bound")
    return api.get("PersistentVolume", bound["spec"]["volumeName"])


def start_pod(api, name, class_name, zone=None, **claim):
    """A pod and its claim, both with this name."""
    api.create(objects.claim(name, class_name, **claim))
    api.create(objects.pod(name, [name], nodeSelector={ZONE: zone} if zone else {}))


def remove(api, name):
    api.delete("Pod", name)
    api.delete(CLAIM, name)
    api.wait_gone(CLAIM, name)


def test_the_shipped_overlay_gives_each_replica_a_volume_in_its_zone(cluster, api, moto, workspace):
    pod = Pod(cluster, workspace, install(api, "overlays/ebs")["Deployment", "csi-provisioner"], "controller")
    pod.start("driver")
    pod.start("csi-provisioner")
    api.create(objects.stateful_set("web", "ebs-example", 3, size="1500Mi", affinity=objects.apart({"app": "web"})))

    zones = [zone_of(api, f"web-{replica}") for replica in range(3)]
    assert sorted(zones) == ZONES
    volumes = agreed(api, moto, 3)
    for replica, zone in enumerate(zones):
        pv = pv_of(api, f"data-web-{replica}")
        volume = volumes[handle(pv)]
        assert (volume["Size"], volume["VolumeType"], volume["Encrypted"]) == (2, "gp3", True)
        assert (affinity(pv), pv["metadata"]["labels"][ZONE]) == ([{ZONE: [zone]}], zone)
        assert pv["spec"]["csi"]["fsType"] == "ext4"
    assert [request for request in cluster.requests() if request.status == 403] == []


def test_allowed_topologies_confine_volumes_under_either_key(api, moto, sidecar):
    for name, key in (("standard", ZONE), ("vendor", EBS_ZONE)):
        api.create(objects.storage_class(f"{name}-waits", EBS, allowed=[{key: [B]}]))
        api.create(objects.storage_class(f"{name}-at-once", EBS, allowed=[{key: [A, C]}], immediate=True))
        api.create_all(objects.claim(f"data-{name}-{replica}", f"{name}-at-once") for replica in range(2))
        start_pod(api, name, f"{name}-waits")

    for name in ("standard", "vendor"):
        assert (zone_of(api, name), affinity(pv_of(api, name))) == (B, [{ZONE: [B]}])
        assert sorted(pv_of(api, f"data-{name}-{replica}")["metadata"]["labels"][ZONE] for replica in (0, 1)) == [A, C]
    agreed(api, moto, 6)


def test_a_snapshot_is_restored_into_another_zone(api, moto, crds, ebs, start_sidecar):
    crds.install()
    start_sidecar(ebs)
    api.create(objects.storage_class("gp3", EBS))
    start_pod(api, "original", "gp3", A)
    original = pv_of(api, "original")
    snapshot_id = moto.ec2.create_snapshot(VolumeId=handle(original))["SnapshotId"]
    ready = {"readyToUse": True, "restoreSize": "1Gi", "boundVolumeSnapshotContentName": "nightly"}
    snapshot = api.create(
        named("VolumeSnapshot", "nightly", spec={"source": {"volumeSnapshotContentName": "nightly"}}, status=ready)
    )
    owner = {key: snapshot["metadata"][key] for key in ("name", "namespace", "uid")}
    spec = {
        "driver": EBS,
        "deletionPolicy": "Retain",
        "source": {"snapshotHandle": snapshot_id},
        "volumeSnapshotRef": owner,
    }
    status = {"readyToUse": True, "restoreSize": 1 << 30, "snapshotHandle": snapshot_id}
    api.create(named("VolumeSnapshotContent", "nightly", spec=spec, status=status))

    source = {"apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": "nightly"}
    start_pod(api, "copy", "gp3", C, size="2Gi", dataSource=source)
    copy = pv_of(api, "copy")

    volumes = agreed(api, moto, 2)
    assert volumes[handle(original)]["AvailabilityZone"] == A
    assert (volumes[handle(copy)]["AvailabilityZone"], volumes[handle(copy)]["SnapshotId"]) == (C, snapshot_id)


def test_an_in_tree_class_gets_an_in_tree_pv_whose_volume_is_deleted_too(api, moto, sidecar):
    api.create(objects.storage_class("old", "kubernetes.io/aws-ebs", parameters={"type": "gp2", "fsType": "xfs"}))
    start_pod(api, "app", "old", B)
    assert zone_of(api, "app") == B
    pv = pv_of(api, "app")

    assert "csi" not in pv["spec"]
    assert affinity(pv) == [{ZONE: [B], REGION: ["us-east-1"]}]
    assert pv["spec"]["awsElasticBlockStore"]["fsType"] == "xfs"
    volume = agreed(api, moto, 1)[handle(pv)]
    assert (volume["AvailabilityZone"], volume["VolumeType"]) == (B, "gp2")
    remove(api, "app")
    agreed(api, moto, 0)


def test_deleting_claims_deletes_their_volumes_unless_they_are_retained(api, moto, sidecar):
    api.create(objects.storage_class("delete", EBS))
    api.create(objects.storage_class("retain", EBS, reclaimPolicy="Retain"))
    classes = {"kept": "retain", "usual": "delete", "pv-first": "delete"}
    for name, class_name in classes.items():
        start_pod(api, name, class_name)
    kept, _, pv_first = (pv_of(api, name) for name in classes)
    api.delete(*identity(pv_first))
    stays(lambda: len(moto.volumes()) == 3, 0.5)

    for name in classes:
        remove(api, name)
    assert list(agreed(api, moto, 1)) == [handle(kept)]


def test_a_kill_in_the_middle_of_creates_leaves_volumes_only_for_the_claims_that_remain(
    api, moto, ebs, workspace, start_sidecar
):
    socket = workspace.folder / "tap.sock"
    with closing(Tap(socket, ebs)) as tap:
        tap.replies.clear()
        sidecar = start_sidecar(socket)
        api.create(objects.storage_class("gp3", EBS))
        for name in ("stays", "goes"):
            start_pod(api, name, "gp3")
        eventually(lambda: len(tap.creations) == 2)
        sidecar.kill()
        made = {name: creation.volume.volume_id for name, creation in tap.creations.items()}
        tap.replies.set()
        assert (len(moto.volumes()), api.list("PersistentVolume")) == (2, [])

        remove(api, "goes")
        sidecar.start()
        first_volume = made[pv_of(api, "stays")["metadata"]["name"]]
        assert list(agreed(api, moto, 1)) == [first_volume]


def test_a_claim_moves_to_another_zone_and_type_through_an_ebs_snapshot(cluster, api, workspace, moto, ebs, sidecar):
    start_snapshotter(cluster, workspace, ebs)
    classes = [objects.storage_class(kind, EBS, parameters={"type": kind}) for kind in ("gp2", "gp3")]
    api.create_all([*classes, snapshot_class("ebs", EBS), objects.claim("data", "gp2", node=A)])
    api.wait(CLAIM, "data", lambda claim: claim["status"]["phase"] == "Bound")
    [old] = agreed(api, moto, 1)

    Repairs(cluster, workspace).run("move", "pvc/data", f"--to-zone={B}", "--class=gp3", "--apply")
    volumes = agreed(api, moto, 2)
    new = volumes[handle(api.get("PersistentVolume", api.get(CLAIM, "data")["spec"]["volumeName"]))]
    assert (new["AvailabilityZone"], new["VolumeType"], bool(new["SnapshotId"])) == (B, "gp3", True)
    assert volumes[old]["AvailabilityZone"] == A
    eventually(lambda: not moto.ec2.describe_snapshots()["Snapshots"])
