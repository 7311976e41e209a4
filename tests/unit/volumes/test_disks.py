import msgspec
import pytest

from provisioner.devcluster import objects
from provisioner.kube.api.types import Attachment, StorageClass, Volume
from provisioner.topology.segments import ZONE
from provisioner.volumes.disks import VolumesByDisk, disk_behind, handle_of
from provisioner.volumes.drivers import driver_behind, driver_of
from provisioner.volumes.index import VolumeIndex

GCE, FILE, BLOB = "pd.csi.storage.gke.io", "file.csi.azure.com", "blob.csi.azure.com"
AZURE, EBS, CINDER = "disk.csi.azure.com", "ebs.csi.aws.com", "cinder.csi.openstack.org"
URI = "/subscriptions/s/resourceGroups/MC_Shop/providers/Microsoft.Compute/disks/db"


def csi(driver, handle, **more):
    return {"csi": {"driver": driver, "volumeHandle": handle, **more}}


def gce(project, place):
    return csi(GCE, f"projects/{project}/{place}/disks/db")


def gce_in_tree(zones=""):
    return {"gcePersistentDisk": {"pdName": "db"}, "labels": {ZONE: zones} if zones else {}}


def share_in_tree(secret):
    return {"azureFile": {"shareName": "docs", "secretName": secret, "secretNamespace": "apps"}}


def volume(name, source, phase="Bound", policy="Delete"):
    metadata = {"name": name, "uid": name, "labels": source.get("labels", {})}
    spec = {**source, "persistentVolumeReclaimPolicy": policy}
    return msgspec.convert({"metadata": metadata, "spec": spec, "status": {"phase": phase}}, Volume)


def attachment(volume_name):
    spec = {"nodeName": "n", "source": {"persistentVolumeName": volume_name}}
    return msgspec.convert({"metadata": {"name": f"of-{volume_name}"}, "spec": spec}, Attachment)


def blocker(released, *others, attachments=()):
    driver = driver_behind(released)
    index = VolumeIndex.of(driver, [released, *others], attachments)
    return index.deletion_blocker(released.metadata.name, handle_of(released, driver))


ONE_DISK = [
    (csi("any", "x"), csi("any", "x")),
    (gce_in_tree("us-west1-a"), gce("shop", "zones/us-west1-a")),
    (gce_in_tree("us-west1-a__us-west1-b"), gce("shop", "regions/us-west1")),
    (gce_in_tree(), gce("shop", "zones/us-west1-b")),
    (gce("shop", "zones/multi-zone"), gce("shop", "zones/us-west1-b")),
    (gce("1234567", "zones/us-west1-a"), gce("shop", "zones/us-west1-a")),
    (csi(AZURE, URI), csi(AZURE, URI.upper())),
    ({"azureDisk": {"diskURI": URI.lower()}}, csi(AZURE, URI)),
    (share_in_tree("azure-storage-account-acct-secret"), csi(FILE, "group#acct#docs###")),
    (csi(FILE, "group#acct#docs#a.vhd#uuid#apps"), csi(FILE, "#acct#docs")),
    (csi(FILE, "g#acct#docs"), share_in_tree("mysecret")),
    (csi(FILE, "g#acct#docs"), csi(FILE, "any text", volumeAttributes={"shareName": "docs"})),
    (csi(FILE, "g#acct#docs"), csi(FILE, "g#acct#docs", volumeAttributes={"shareName": "${pvc.metadata.name}"})),
    (csi(FILE, "g#acct#docs"), csi(FILE, "g#other#docs", nodeStageSecretRef={"name": "key"})),
    (csi(BLOB, "g#acct#docs#uuid"), csi(BLOB, "acct_docs", volumeAttributes={"containerName": "docs"})),
    ({"awsElasticBlockStore": {"volumeID": "aws://us-east-1a/vol-1"}}, csi(EBS, "vol-1")),
    (csi(EBS, "aws:///vol-1"), csi(EBS, "vol-1")),
    ({"cinder": {"volumeID": "AB-12"}}, csi(CINDER, "ab-12")),
]
TWO_DISKS = [
    (csi("any", "x"), csi("any", "X")),
    (csi("any", "x"), csi("another", "x")),
    (csi("any", "a#b#c#1"), csi("any", "a#b#c#2")),
    (gce_in_tree("us-west1-a"), gce("shop", "zones/us-west1-b")),
    (gce("shop", "zones/us-west1-a"), gce("bank", "zones/us-west1-a")),
    (gce("shop", "zones/us-west1-a"), gce("shop", "regions/us-west1")),
    (csi(AZURE, URI), csi(AZURE, URI.replace("Shop", "Bank"))),
    (share_in_tree("azure-storage-account-acct-secret"), csi(FILE, "group#other#docs")),
    (csi(FILE, "g#acct#docs"), csi(FILE, "g#acct#logs")),
    (csi(FILE, "g#acct#docs"), csi(FILE, "id", volumeAttributes={"shareName": "docs", "storageAccount": "other"})),
]


@pytest.mark.parametrize(("first", "second"), ONE_DISK)
def test_a_pv_keeps_its_disk_however_the_released_one_spells_it(first, second):
    released, bound = volume("old", first, "Released"), volume("new", second)
    assert "the PV new refers to it too" in blocker(released, bound).cause
    assert VolumesByDisk([released, bound]).of(disk_behind(bound)) == [released, bound]


@pytest.mark.parametrize(("first", "second"), TWO_DISKS)
def test_a_similar_handle_of_another_disk_blocks_nothing(first, second):
    released, bound = volume("old", first, "Released"), volume("new", second)
    assert blocker(released, bound) is None
    assert VolumesByDisk([released, bound]).of(disk_behind(bound)) == [bound]


def test_a_second_pv_lets_the_disk_go_only_if_it_is_due_for_deletion_too_and_detached():
    source = csi("any", "x")
    released = volume("old", source, "Released")
    assert blocker(released, volume("new", source, "Released")) is None
    assert blocker(released, volume("new", source, "Released", "Retain"))
    assert blocker(released, volume("new", source, "Available"))
    assert not blocker(released, volume("new", source, "Released"), attachments=[attachment("new")]).node


def test_an_attachment_of_the_pv_itself_is_a_wait_for_its_node():
    released = volume("old", csi("any", "x"), "Released")
    assert blocker(released, attachments=[attachment("old")]).node == "n"
    assert blocker(released, attachments=[attachment("unrelated")]) is None


def test_a_pv_without_a_handle_is_never_deleted():
    assert "names no disk" in VolumeIndex.of("any", [], []).deletion_blocker("old", "").cause


def test_a_share_whose_account_is_in_a_secret_may_be_that_of_any_account():
    mounted = csi(FILE, "g#other#docs", volumeAttributes={"secretName": "key"})
    assert blocker(volume("old", csi(FILE, "g#acct#docs"), "Released"), volume("new", mounted))


def test_a_pv_that_no_driver_mounts_has_no_disk():
    nfs = volume("nfs", {"nfs": {"server": "files", "path": "/"}})
    assert driver_behind(nfs) == "" and disk_behind(nfs) is None
    assert VolumesByDisk([nfs]).of(disk_behind(nfs)) == []


@pytest.mark.parametrize(
    ("provisioner", "driver"), [(EBS, EBS), ("kubernetes.io/aws-ebs", EBS), ("kubernetes.io/no-provisioner", "")]
)
def test_a_class_has_the_driver_that_it_names_or_that_replaces_its_plugin(provisioner, driver):
    assert driver_of(msgspec.convert(objects.storage_class("fast", provisioner), StorageClass)) == driver
