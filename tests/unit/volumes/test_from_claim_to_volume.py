"""Each thing that a claim or its class says arrives in the call and in the PV."""

import msgspec
import pytest
from msgspec.structs import replace

from provisioner.csi import csi_pb2 as pb
from provisioner.devcluster import objects
from provisioner.devcluster.objects import DRIVER, SELECTED_NODE
from provisioner.errors import Refusal
from provisioner.kube.api.storage import AttributesClass
from provisioner.kube.api.types import StorageClass
from provisioner.topology.index import NodeIndex
from provisioner.topology.policy import Policy
from provisioner.topology.segments import ZONE
from provisioner.volumes import pv
from provisioner.volumes.lookups import at_once
from provisioner.volumes.options import RequestOptions
from provisioner.volumes.preparation import resolve_claim
from provisioner.volumes.wire import create_request, request_for_log
from tests.unit.volumes.samples import (
    CAPABILITIES,
    CLONE,
    RESTORE,
    UID,
    Answers,
    claim,
    options,
    source_in,
    volume_request,
)

OURS = "csi.storage.k8s.io/"


def resolved(made, lookups, given=None, **fields):
    storage_class = msgspec.convert(objects.storage_class("fast", **fields), StorageClass)
    return at_once(resolve_claim(made, storage_class, given or options(), lookups)).request


def sent(request, secrets=None):
    return pb.CreateVolumeRequest.FromString(create_request(request, None, secrets or {}))


def volume_of(request, *segments, driver=DRIVER, **policy):
    location = pv.locate(request, segments, NodeIndex(driver), Policy(**policy), 0)
    return pv.build_volume(request, pb.Volume(volume_id="vol-1"), location, driver, "run-1")


def test_a_file_system_volume_is_asked_for_and_written_as_its_claim_and_class_say():
    modes = ["ReadWriteOnce", "ReadOnlyMany"]
    request = resolved(
        claim(size="3Gi", accessModes=modes, metadata={"annotations": {SELECTED_NODE: "a-1"}}),
        Answers(),
        options(extra_metadata=True),
        parameters={f"{OURS}fstype": "xfs", "tier": "gold"},
        mountOptions=["noatime"],
        reclaimPolicy="Retain",
    )
    call, volume = sent(request, {"password": "sesame"}), volume_of(request)
    assert (call.name, call.capacity_range.required_bytes, request.node) == (f"pvc-{UID}", 3 << 30, "a-1")
    assert call.secrets == {"password": "sesame"} and not call.HasField("volume_content_source")
    names = {f"{OURS}pvc/name": "data", f"{OURS}pvc/namespace": "apps", f"{OURS}pv/name": call.name}
    assert call.parameters == {"tier": "gold"} | names
    assert [(each.mount.fs_type, each.mount.mount_flags) for each in call.volume_capabilities] == [
        ("xfs", ["noatime"])
    ] * 2
    assert (volume["metadata"]["name"], volume["metadata"]["finalizers"]) == (call.name, [pv.FINALIZER])
    assert volume["spec"] == {
        "accessModes": modes,
        "capacity": {"storage": "3Gi"},
        "claimRef": request.claim,
        "csi": {
            "driver": DRIVER,
            "volumeHandle": "vol-1",
            "volumeAttributes": {"storage.kubernetes.io/csiProvisionerIdentity": "run-1"},
            "fsType": "xfs",
        },
        "mountOptions": ["noatime"],
        "persistentVolumeReclaimPolicy": "Retain",
        "storageClassName": "fast",
        "volumeMode": "Filesystem",
    }


def test_a_block_volume_and_a_read_only_one_are_written_as_such():
    spec = volume_of(
        volume_request(given=options(publish_read_only=True), volumeMode="Block", accessModes=["ReadOnlyMany"])
    )["spec"]
    assert (spec["volumeMode"], spec["csi"]["readOnly"]) == ("Block", True)


def test_each_secret_goes_where_its_user_looks_for_it():
    uses = ("controller-publish", "controller-expand", "node-stage", "node-publish", "node-expand")
    parameters = {}
    for use in (*uses, "provisioner", "controller-modify"):
        parameters |= {f"{OURS}{use}-secret-name": use, f"{OURS}{use}-secret-namespace": "csi"}
    volume = volume_of(volume_request(parameters))
    fields = ("controllerPublish", "controllerExpand", "nodeStage", "nodePublish", "nodeExpand")
    assert tuple(volume["spec"]["csi"][f"{field}SecretRef"]["name"] for field in fields) == uses
    annotations = volume["metadata"]["annotations"]
    assert annotations[f"{pv.DELETION_SECRET}name"] == "provisioner"
    assert annotations["volume.kubernetes.io/controller-modify-secret-name"] == "controller-modify"


def test_only_the_chosen_annotations_and_labels_are_passed():
    metadata = {"annotations": {"a/x": "1", "l/x": "2"}, "labels": {"a/x": "3", "l/x": "4"}}
    request = volume_request(given=options(annotation_prefixes=("a/",), label_prefixes=("l/",)), metadata=metadata)
    assert request.parameters == {f"{OURS}pvc/annotations/a/x": "1", f"{OURS}pvc/labels/l/x": "4"}


@pytest.mark.parametrize("field", ["dataSource", "dataSourceRef"])
@pytest.mark.parametrize(
    ("source", "wanted"),
    [(RESTORE, {"snapshot": {"snapshot_id": "snap-1"}}), (CLONE, {"volume": {"volume_id": "vol-1"}})],
)
def test_a_copy_names_its_source_by_the_drivers_id_and_the_reply_must_name_one_too(field, source, wanted):
    request = resolved(claim(**{field: source}), source_in(ZONE, "a"))
    assert sent(request).volume_content_source == pb.VolumeContentSource(**wanted)
    assert pv.defect(request, pb.Volume(content_source=wanted)) is None
    assert "names no content source" in pv.defect(request, pb.Volume())


@pytest.mark.parametrize(("size", "is_fit"), [(0, True), ((1 << 30) - 1, False), (1 << 30, True), (2 << 30, True)])
def test_a_disk_is_fit_unless_it_is_known_to_be_too_small(size, is_fit):
    assert (pv.defect(volume_request(), pb.Volume(capacity_bytes=size)) is None) == is_fit


@pytest.mark.parametrize("source", [CLONE, RESTORE])
@pytest.mark.parametrize(("gate", "text"), [(False, "CrossNamespaceVolumeDataSource"), (True, "CRD is missing")])
def test_a_source_in_another_namespace_needs_the_gate_and_the_grants_crd(source, gate, text):
    with pytest.raises(Refusal, match=text):
        resolved(
            claim(dataSourceRef=source | {"namespace": "other"}), source_in(ZONE, "a"), options(cross_namespace=gate)
        )


@pytest.mark.parametrize(
    ("source", "missing", "text"),
    [
        (RESTORE, "snapshot", "does not exist"),
        (RESTORE, "snapshot_content", "not bound"),
        (CLONE, "claim", "does not exist"),
        (CLONE, "volume", "not Bound"),
    ],
)
def test_a_source_of_which_a_part_is_missing_is_refused(source, missing, text):
    lookups = source_in(ZONE, "a")
    del lookups.answers[missing]
    with pytest.raises(Refusal, match=text):
        resolved(claim(dataSource=source), lookups)


def test_an_attributes_class_of_the_driver_reaches_the_call_and_the_volume():
    def with_class_of(driver):
        found = msgspec.convert({"driverName": driver, "parameters": {"iops": "4000"}}, AttributesClass)
        return resolved(claim(volumeAttributesClassName="gold"), Answers(attributes_class=found))

    request = with_class_of(DRIVER)
    assert sent(request).mutable_parameters == {"iops": "4000"}
    assert volume_of(request)["spec"]["volumeAttributesClassName"] == "gold"
    with pytest.raises(Refusal, match="is for the driver other"):
        with_class_of("other")


def test_an_in_tree_class_is_translated_for_the_driver_and_gets_an_in_tree_volume():
    ebs, plugin = "ebs.csi.aws.com", "kubernetes.io/aws-ebs"
    given = RequestOptions(ebs, CAPABILITIES)
    request = resolved(claim(), Answers(), given, driver=plugin, parameters={"fsType": "xfs"})
    volume = volume_of(request, driver=ebs)
    assert not request.parameters and volume["spec"]["awsElasticBlockStore"]["fsType"] == "xfs"
    assert volume["metadata"]["annotations"]["pv.kubernetes.io/provisioned-by"] == plugin
    assert "csi" in volume_of(replace(request, provisioner=ebs), driver=ebs)["spec"]


def test_a_reply_whose_topology_no_volume_can_hold_is_refused():
    with pytest.raises(Refusal, match="can have no PV"):
        pv.reported_segments(volume_request(), pb.Volume(accessible_topology=[{"segments": {"not a key": "a"}}]))


def test_the_logged_request_hides_the_mount_options_and_leaves_a_block_volume_as_it_is():
    assert request_for_log(volume_request(), None).volume_capabilities[0].mount.mount_flags == ["[hidden]"]
    assert request_for_log(volume_request(volumeMode="Block"), None).volume_capabilities[0].HasField("block")
