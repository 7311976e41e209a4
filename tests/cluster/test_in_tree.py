"""Classes and PVs that name an in-tree plugin, served by a mock under the name of its CSI driver."""

import pytest

from provisioner.csi import csi_pb2 as pb
from provisioner.devcluster import objects
from provisioner.topology.intree import plugin_for
from provisioner.topology.segments import BETA_ZONE, REGION, ZONE
from tests.harness import affinity, handed_claim, release, set_phase, wait_for_event, wait_for_volume

EBS = "ebs.csi.aws.com"
AZURE_ID = "/subscriptions/s/resourceGroups/g/providers/Microsoft.Compute/disks/d"
# Driver: the id that it answers, a part of the stored source, the id that DeleteVolume gets.
VOLUMES = {
    EBS: ("vol-1", ("awsElasticBlockStore", "volumeID", "vol-1"), "vol-1"),
    "disk.csi.azure.com": (AZURE_ID, ("azureDisk", "diskName", "d"), AZURE_ID),
    "file.csi.azure.com": ("g#account#share", ("azureFile", "shareName", "share"), "g#account#share#{pv}#default"),
    "cinder.csi.openstack.org": ("id", ("cinder", "volumeID", "id"), "id"),
    "csi.vsphere.vmware.com": ("id", ("vsphereVolume", "volumePath", "[ds] d.vmdk"), "[ds] d.vmdk"),
    "pxd.portworx.com": ("id", ("portworxVolume", "volumeID", "id"), "id"),
}


@pytest.fixture
def serve(api, start_driver, start_sidecar):
    def start(name, volume_id=None, zones=("us-east-1a", "us-east-1b"), **options):
        key = plugin_for(name).zone_key
        driver = start_driver(name=name, zone_key=key, topology=bool(key))

        def hook(method, request, proceed):
            reply = pb.DeleteVolumeResponse() if method == "DeleteVolume" else proceed()
            if method == "CreateVolume":
                reply.volume.volume_id = volume_id or reply.volume.volume_id
                reply.volume.volume_context["initialvolumefilepath"] = "[ds] d.vmdk"
            return reply

        driver.hook = hook
        api.create_all(objects.zonal_nodes(zones, key=key, driver=name) if key else [])
        start_sidecar(driver, **options)
        return driver

    return start


def claim_of(api, driver, title="old", **class_fields):
    name = driver.config.name
    api.create(objects.storage_class(title, plugin_for(name).name, immediate=True, **class_fields))
    metadata = {"annotations": {"pv.kubernetes.io/migrated-to": name}}
    return api.create(handed_claim(title, title, driver=name, metadata=metadata))


def deleted_id(api, driver, pv):
    api.wait_gone("PersistentVolume", pv["metadata"]["name"])
    [request] = driver.calls("DeleteVolume")
    return request.volume_id


@pytest.mark.parametrize("name", VOLUMES)
def test_a_volume_is_stored_with_the_in_tree_source_and_deleted_through_the_driver(api, serve, name):
    volume_id, (source, field, value), handle = VOLUMES[name]
    driver = serve(name, volume_id)
    claim = claim_of(api, driver)

    pv = wait_for_volume(api, claim)
    assert pv["spec"][source][field] == value
    assert pv["metadata"]["annotations"]["pv.kubernetes.io/provisioned-by"] == plugin_for(name).name

    release(api, claim, pv)
    assert deleted_id(api, driver, pv) == handle.format(pv=pv["metadata"]["name"])


def test_a_pv_that_an_unanswered_write_left_is_known_though_its_source_spells_the_id_differently(api, proxy, serve):
    proxy.refuse("create", "persistentvolumes", 409, times=1, after=True)
    driver = serve("csi.vsphere.vmware.com", "id", kubeconfig=proxy.kubeconfig)
    claim = claim_of(api, driver)

    wait_for_event(api, claim, "ProvisioningSucceeded")
    assert api.events(claim, "ProvisioningFailed") == []


def test_a_regional_gce_disk_keeps_both_its_zones_and_is_deleted_by_its_region(api, serve):
    zones = ["us-west1-a", "us-west1-b", "us-west1-c"]
    driver = serve("pd.csi.storage.gke.io", "projects/p/regions/us-west1/disks/d", zones)
    claim = claim_of(api, driver, parameters={"zones": "us-west1-a,us-west1-c", "fsType": "xfs", "scope": "regional"})

    pv = wait_for_volume(api, claim)
    [request] = driver.calls("CreateVolume")
    assert dict(request.parameters) == {"scope": "regional"}
    assert pv["spec"]["gcePersistentDisk"] == {"pdName": "d", "fsType": "xfs"}
    assert pv["metadata"]["labels"] == {ZONE: "us-west1-a__us-west1-c", REGION: "us-west1"}
    assert sorted(zone for term in affinity(pv) for zone in term[ZONE]) == ["us-west1-a", "us-west1-c"]

    release(api, claim, pv)
    assert deleted_id(api, driver, pv) == "projects/UNSPECIFIED/regions/us-west1/disks/d"


def test_each_way_to_name_a_zone_works_but_not_two_at_once(api, serve):
    driver, zone = serve(EBS), "us-east-1b"
    twice = claim_of(api, driver, "twice", parameters={"zone": zone}, allowed=[{ZONE: [zone]}])
    claims = [
        claim_of(api, driver, "zone", parameters={"zone": zone}),
        claim_of(api, driver, "zones", parameters={"zones": zone}),
        claim_of(api, driver, "beta", allowed=[{BETA_ZONE: [zone]}]),
        claim_of(api, driver, "standard", allowed=[{ZONE: [zone]}]),
    ]
    for claim in claims:
        assert affinity(wait_for_volume(api, claim)) == [{ZONE: [zone], REGION: ["us-east-1"]}]
    wait_for_event(api, twice, "ProvisioningFailed", "both the parameter zone and allowedTopologies")
    assert [len(request.accessibility_requirements.requisite) for request in driver.calls("CreateVolume")] == [1] * 4


def test_volumes_of_the_plugin_itself_are_deleted_unless_their_id_is_malformed(api, serve):
    def released(name, volume_id):
        spec = {
            "awsElasticBlockStore": {"volumeID": volume_id},
            "accessModes": ["ReadWriteOnce"],
            "capacity": {"storage": "1Gi"},
            "claimRef": {"namespace": objects.APPS, "name": name, "uid": name},
            "persistentVolumeReclaimPolicy": "Delete",
        }
        notes = {"pv.kubernetes.io/provisioned-by": "kubernetes.io/aws-ebs", "pv.kubernetes.io/migrated-to": EBS}
        pv = api.create(objects.named("PersistentVolume", name, metadata={"annotations": notes}, spec=spec))
        return set_phase(api, pv, "Released")

    bad, good = released("bad", "aws://us-east-1a/other/vol-1"), released("good", "aws://us-east-1a/vol-2")
    driver = serve(EBS)
    wait_for_event(api, bad, "VolumeFailedDelete", "neither vol-ID nor aws://ZONE/vol-ID")
    assert deleted_id(api, driver, good) == "vol-2"
    assert api.get("PersistentVolume", "bad")
