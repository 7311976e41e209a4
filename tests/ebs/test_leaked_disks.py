"""doctor asks moto for the disks, and reads the PVs from a file."""

import time

from provisioner.diagnose.doctor.leaks import check_ebs_disks
from provisioner.diagnose.state.cluster_state import ClusterState
from provisioner.diagnose.state.disks import list_ebs_disks
from tests.unit.diagnose.running import run, saved
from tests.unit.diagnose.scenes import EBS, volume

ZONE = "us-east-1b"


def create(moto, cluster, claim=""):
    tags = {f"kubernetes.io/cluster/{cluster}": "owned"}
    if claim:
        tags |= {"kubernetes.io/created-for/pvc/namespace": "shop", "kubernetes.io/created-for/pvc/name": claim}
    tagging = [{"ResourceType": "volume", "Tags": [{"Key": key, "Value": value} for key, value in tags.items()]}]
    return moto.ec2.create_volume(AvailabilityZone=ZONE, Size=20, TagSpecifications=tagging)["VolumeId"]


def test_only_this_clusters_disks_without_a_pv_are_listed_and_none_is_deleted(moto, tmp_path):
    leaked = create(moto, "prod", "lost")
    of_csi = volume("csi", driver=None, csi={"driver": EBS, "volumeHandle": create(moto, "prod", "csi")})
    in_tree = {"volumeID": f"aws://{ZONE}/{create(moto, 'prod', 'old')}"}
    create(moto, "prod")  # A node's root disk.
    create(moto, "staging", "theirs")
    file = saved(tmp_path, [of_csi, volume("old", driver=None, awsElasticBlockStore=in_tree)])

    report = run("doctor", "--ebs-cluster-id=prod", "-f", file, "-o", "json").json
    assert report["disks"] == [{"driver": EBS, "checked": 3, "withoutPv": 1}]
    [finding] = report["findings"]
    assert (finding["objects"], finding["severity"]) == ([f"disk/{leaked}"], "warning")
    assert f"20 GiB in {ZONE}" in finding["message"] and "claim shop/lost" in finding["message"]
    assert len(moto.volumes()) == 5

    later = ClusterState(time.time() + 3.5 * 86_400)
    later.live = True
    aged = {one.objects[0]: one for one in check_ebs_disks(later, list_ebs_disks("prod"))[1]}[f"disk/{leaked}"]
    assert aged.severity == "problem" and "made 3 days ago" in aged.message

    [mistyped] = run("doctor", "--ebs-cluster-id=prdo", "-f", file, "-o", "json").json["findings"]
    assert "none is checked" in mistyped["message"]
