from copy import deepcopy

import msgspec
import pytest

from provisioner.devcluster.objects import affinity
from provisioner.errors import Refusal
from provisioner.kube.api.types import Volume
from provisioner.topology.intree import PLUGINS
from provisioner.topology.segments import BETA_REGION, BETA_ZONE, REGION, ZONE

EBS, GCE, AZURE_DISK, AZURE_FILE, CINDER, VSPHERE, PORTWORX = PLUGINS
GCE_ID = "projects/p/zones/us-central1-a/disks/d"
AZURE_ID = "/subscriptions/s/resourceGroups/g/providers/Microsoft.Compute/disks/d"
VMDK = {"initialvolumefilepath": "[ds] d.vmdk"}


def stored(plugin, handle="id", places=(), **csi):
    pv = {"metadata": {"name": "pv", "annotations": {}}, "spec": {"csi": {"volumeHandle": handle, **csi}}}
    if places:
        segments = [place if isinstance(place, dict) else {plugin.zone_key: place} for place in places]
        terms = [[{"key": k, "operator": "In", "values": [v]} for k, v in place.items()] for place in segments]
        pv["spec"]["nodeAffinity"] = {"required": {"nodeSelectorTerms": [{"matchExpressions": t} for t in terms]}}
    before = deepcopy(pv)
    result = plugin.to_in_tree(pv)
    assert pv == before
    return result


def volume(spec, **metadata):
    return msgspec.convert({"metadata": {"name": "pv", **metadata}, "spec": spec}, Volume)


@pytest.mark.parametrize(
    ("plugin", "handle", "csi", "spec"),
    [
        (
            EBS,
            "vol-1",
            {"fsType": "xfs", "readOnly": True, "volumeAttributes": {"partition": "2"}},
            {"awsElasticBlockStore": {"volumeID": "vol-1", "fsType": "xfs", "readOnly": True, "partition": 2}},
        ),
        (GCE, GCE_ID, {"volumeAttributes": {"partition": ""}}, {"gcePersistentDisk": {"pdName": "d"}}),
        (CINDER, "id", {"fsType": "xfs"}, {"cinder": {"volumeID": "id", "fsType": "xfs"}}),
        (PORTWORX, "id", {"readOnly": True}, {"portworxVolume": {"volumeID": "id", "readOnly": True}}),
        (VSPHERE, "id", {"readOnly": True, "volumeAttributes": VMDK}, {"vsphereVolume": {"volumePath": "[ds] d.vmdk"}}),
    ],
)
def test_the_in_tree_source_replaces_the_csi_source(plugin, handle, csi, spec):
    assert stored(plugin, handle, **csi)["spec"] == spec


def test_an_azure_disk_takes_its_settings_from_the_volume_context():
    plain = {"diskName": "d", "diskURI": AZURE_ID, "kind": "Managed", "fsType": "", "readOnly": False}
    assert stored(AZURE_DISK, AZURE_ID)["spec"]["azureDisk"] == plain
    tuned = stored(AZURE_DISK, AZURE_ID, fsType="ext4", volumeAttributes={"cachingMode": "None", "fsType": "xfs"})
    assert tuned["spec"]["azureDisk"] == plain | {"cachingMode": "None", "fsType": "xfs"}


def test_an_azure_file_finds_its_secret_in_the_class_then_the_context_then_the_id():
    def secret(**csi):
        source = stored(AZURE_FILE, "group#account#share", **csi)["spec"]["azureFile"]
        return source["secretNamespace"], source["secretName"]

    context = {"secretName": "given", "secretNamespace": "there"}
    assert secret() == ("default", "azure-storage-account-account-secret")
    assert secret(volumeAttributes=context) == ("there", "given")
    assert secret(volumeAttributes=context, nodeStageSecretRef={"name": "mine", "namespace": "a"}) == ("a", "mine")


@pytest.mark.parametrize(
    ("zone", "region"),
    [
        ("us-east-1a", "us-east-1"),
        ("us-gov-west-1b", "us-gov-west-1"),
        ("us-west-2-lax-1a", "us-west-2"),
        ("us-east-1-wl1-bos-wlz-1", "us-east-1"),
    ],
)
def test_an_aws_volume_gets_the_region_of_its_zone(zone, region):
    pv = stored(EBS, places=[zone])
    assert pv["metadata"]["labels"] == {ZONE: zone, REGION: region}
    assert affinity(pv) == [{ZONE: [zone], REGION: [region]}]


def test_a_reply_under_the_beta_label_stays_under_beta_labels():
    pv = stored(EBS, places=[{BETA_ZONE: "us-east-1a"}])
    assert pv["metadata"]["labels"] == {BETA_ZONE: "us-east-1a", BETA_REGION: "us-east-1"}


def test_several_zones_stay_alternatives_and_share_one_label():
    pv = stored(CINDER, places=["b", "a"])
    assert affinity(pv) == [{ZONE: ["b"]}, {ZONE: ["a"]}]
    assert pv["metadata"]["labels"] == {ZONE: "a__b"}
    assert "labels" not in stored(CINDER, places=["a" * 40, "b" * 40])["metadata"]


def test_a_vsphere_volume_is_labelled_with_its_first_zone_and_the_drivers_region():
    places = [{VSPHERE.zone_key: zone, "topology.csi.vmware.com/region": "r"} for zone in "ba"]
    pv = stored(VSPHERE, places=places, volumeAttributes=VMDK)
    assert affinity(pv) == [{ZONE: ["b"], REGION: ["r"]}, {ZONE: ["a"], REGION: ["r"]}]
    assert pv["metadata"]["labels"] == {ZONE: "a", REGION: "r"}


def test_an_azure_disk_keeps_the_drivers_key():
    assert affinity(stored(AZURE_DISK, AZURE_ID, [""])) == [{AZURE_DISK.zone_key: [""]}]


@pytest.mark.parametrize(
    ("plugin", "given", "cause"),
    [
        (EBS, {"places": ["moon"]}, "'moon' is not named like us-east-1a"),
        (EBS, {"places": [{"rack": "1"}]}, "names no zone"),
        (EBS, {"volumeAttributes": {"partition": "one"}}, "'one' is not a number"),
        (GCE, {}, "not like projects/"),
        (AZURE_DISK, {}, "not like /subscriptions/"),
        (AZURE_FILE, {}, "not like GROUP#ACCOUNT#SHARE"),
        (VSPHERE, {}, "no initialvolumefilepath"),
    ],
)
def test_a_reply_that_makes_no_in_tree_volume_is_refused_with_the_remedy(plugin, given, cause):
    with pytest.raises(Refusal, match=f"^Volume id .*{cause}.* provisioner is {plugin.driver}"):
        stored(plugin, **given)


@pytest.mark.parametrize(
    ("plugin", "given", "handle"),
    [
        (EBS, {"handle": "vol-1"}, "vol-1"),
        (GCE, {"handle": GCE_ID}, "projects/UNSPECIFIED/zones/UNSPECIFIED/disks/d"),
        (GCE, {"handle": GCE_ID, "places": ["x-y-a"]}, "projects/UNSPECIFIED/zones/x-y-a/disks/d"),
        (GCE, {"handle": GCE_ID, "places": ["x-y-a", "x-y-b"]}, "projects/UNSPECIFIED/regions/x-y/disks/d"),
        (AZURE_DISK, {"handle": AZURE_ID}, AZURE_ID),
        (AZURE_FILE, {"handle": "group#account#share##uuid"}, "group#account#share#pv#default"),
        (CINDER, {}, "id"),
        (VSPHERE, {"volumeAttributes": VMDK}, "[ds] d.vmdk"),
        (PORTWORX, {}, "id"),
    ],
)
def test_a_stored_volume_has_a_handle_for_its_own_plugin_only(plugin, given, handle):
    pv = msgspec.convert(stored(plugin, **given), Volume)
    assert {each: each.handle(pv) for each in PLUGINS} == dict.fromkeys(PLUGINS) | {plugin: handle}


@pytest.mark.parametrize("name", ["vol-1", "aws://us-east-1a/vol-1", "aws:///vol-1"])
def test_every_old_spelling_of_an_ebs_volume_gives_its_id(name):
    assert EBS.handle(volume({"awsElasticBlockStore": {"volumeID": name}})) == "vol-1"


def test_an_old_azure_file_has_its_secret_beside_its_claim():
    pv = volume({"azureFile": {"secretName": "mine", "shareName": "share"}, "claimRef": {"namespace": "apps"}})
    assert AZURE_FILE.handle(pv) == "#mine#share#pv#apps"


@pytest.mark.parametrize(
    ("plugin", "pv", "cause"),
    [
        (EBS, volume({"awsElasticBlockStore": {"volumeID": "aws://zone/other/vol-1"}}), "neither vol-ID"),
        (GCE, volume({"gcePersistentDisk": {"pdName": "d"}}, labels={ZONE: "x-y-a__x-z-a"}), "several regions"),
        (AZURE_DISK, volume({"azureDisk": {"diskURI": "https://a/vhds/d", "kind": "Shared"}}), "only Managed"),
        (AZURE_FILE, volume({"azureFile": {"secretName": "s", "shareName": "s"}}), "secretNamespace"),
        (CINDER, volume({"cinder": {}}), "no volumeID"),
    ],
)
def test_no_handle_is_guessed_for_a_malformed_volume(plugin, pv, cause):
    with pytest.raises(Refusal, match=f"^PV pv .*{cause}"):
        plugin.handle(pv)
