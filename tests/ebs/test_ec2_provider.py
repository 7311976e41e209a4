"""The EC2 provider against moto, without a control plane."""

from datetime import UTC, datetime, timedelta

import pytest

from provisioner.errors import UsageError
from provisioner.labelling.ec2 import Ec2Disks

A, B = "us-east-1a", "us-east-1b"
OWNED = {"kubernetes.io/cluster/prod": "owned"}
KEY = "topology.ebs.csi.aws.com"


def create(moto, zone, size, tags):
    listed = [{"Key": key, "Value": value} for key, value in tags.items()]
    tagging = [{"ResourceType": "volume", "Tags": listed}]
    return moto.ec2.create_volume(AvailabilityZone=zone, Size=size, TagSpecifications=tagging)["VolumeId"]


def after_each_reply(provider, change):
    """For what moto does not model."""
    provider._ec2.meta.events.register("after-call.ec2.DescribeVolumes", lambda parsed, **_: change(parsed))


def test_it_lists_only_this_clusters_volumes_with_what_their_tags_say(moto):
    claim = {"kubernetes.io/created-for/pvc/namespace": "shop", "kubernetes.io/created-for/pvc/name": "data"}
    leaked = create(moto, B, 20, OWNED | claim | {"CSIVolumeName": "pvc-1"})
    root = create(moto, A, 8, OWNED)
    moto.ec2.attach_volume(VolumeId=root, InstanceId=moto.run_instance(A), Device="/dev/sdf")
    create(moto, A, 1, {"kubernetes.io/cluster/prod-2": "owned", "CSIVolumeName": "pvc-2"})
    create(moto, A, 1, {"kubernetes.io/cluster/prod": "shared"})

    disks = {disk.id: disk for disk in Ec2Disks().owned_by("prod")}
    assert disks.keys() == {leaked, root}
    assert disks[leaked]._replace(created=None) == (leaked, 20, B, None, False, "shop/data", "pvc-1", True)
    assert disks[root]._replace(created=None) == (root, 8, A, None, True, "", "", False)
    assert abs(datetime.now(UTC) - disks[leaked].created) < timedelta(minutes=5)
    assert Ec2Disks().owned_by("prod*") == []


def test_it_follows_the_pages(moto):
    volumes = [create(moto, A, 1, OWNED) for _ in range(3)]
    provider, asked = Ec2Disks(), []

    def one_volume_a_page(reply):
        reply["Volumes"] = reply["Volumes"][len(asked) - 1 : len(asked)]
        if len(asked) < len(volumes):
            reply["NextToken"] = f"page-{len(asked)}"

    provider._ec2.meta.events.register("provide-client-params", lambda params, **_: asked.append(dict(params)))
    after_each_reply(provider, one_volume_a_page)
    assert sorted(disk.id for disk in provider.owned_by("prod")) == sorted(volumes)
    assert [each.get("NextToken") for each in asked] == [None, "page-1", "page-2"]


def test_a_refusal_by_ec2_names_the_permission(moto):
    provider = Ec2Disks()

    def refuse(http_response, parsed, **_):
        http_response.status_code = 403
        parsed["Error"] = {"Code": "UnauthorizedOperation", "Message": "not authorized"}

    provider._ec2.meta.events.register("after-call.ec2.DescribeVolumes", refuse)
    with pytest.raises(UsageError, match=r"UnauthorizedOperation.*ec2:DescribeVolumes"):
        provider.owned_by("prod")


async def test_a_volume_on_an_outpost_is_reached_only_from_that_outpost(moto):
    volume, provider = create(moto, A, 1, OWNED), Ec2Disks()
    outpost = {"OutpostArn": "arn:aws:outposts:us-east-1:111122223333:outpost/op-0a1b"}
    after_each_reply(provider, lambda reply: reply["Volumes"][0].update(outpost))
    [disk] = await provider.find(volume)
    expected = {"zone": A, "partition": "aws", "region": "us-east-1", "account-id": "111122223333"}
    assert disk.segments == [{f"{KEY}/{key}": value for key, value in (expected | {"outpost-id": "op-0a1b"}).items()}]

    outpost["OutpostArn"] = "op-0a1b"
    with pytest.raises(ValueError, match="is not an Outpost's ARN"):
        await provider.find(volume)


async def test_a_multi_az_volume_is_reached_from_both_its_zones(moto):
    volume, provider = create(moto, B, 1, OWNED), Ec2Disks()
    zone = f"<availabilityZone>{A}</availabilityZone>"
    standby = f"<standbyAvailabilityZoneSet><item>{zone}</item></standbyAvailabilityZoneSet>"
    element = f"<multiAvailabilityZoneConfiguration>{standby}</multiAvailabilityZoneConfiguration>"

    def add_to_the_xml(response_dict, **_):
        """So that the names of the fields are those of botocore's model."""
        response_dict["body"] = response_dict["body"].replace(b"<volumeId>", element.encode() + b"<volumeId>", 1)

    provider._ec2.meta.events.register("before-parse.ec2.DescribeVolumes", add_to_the_xml)
    [disk] = await provider.find(volume)
    assert disk.segments == [{f"{KEY}/zone": A}, {f"{KEY}/zone": B}]
    assert [disk.zone for disk in provider.owned_by("prod")] == [f"{A} and {B}"]
