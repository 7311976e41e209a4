import random

import pytest

from provisioner.csi import csi_pb2 as pb
from provisioner.errors import Refusal
from provisioner.kube.api.types import StorageClass
from provisioner.topology.intree import PLUGINS
from provisioner.topology.requirement import Requirement
from provisioner.volumes.builder import build_request
from provisioner.volumes.options import RequestOptions
from provisioner.volumes.volume_request import SecretRef
from provisioner.volumes.wire import create_request
from tests.unit.volumes.samples import CAPABILITIES, UID, claim, options, volume_request

OURS = "csi.storage.k8s.io/"
RESTORE = {"apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": "nightly"}


def sent(made, requirement=None):
    return pb.CreateVolumeRequest.FromString(create_request(made, requirement, {}))


def secret(use, name, namespace="csi"):
    return {f"{OURS}{use}secret-name": name, f"{OURS}{use}secret-namespace": namespace}


@pytest.mark.parametrize(
    ("mode", "plain", "with_multi_writer"),
    [
        ("ReadWriteOnce", "SINGLE_NODE_WRITER", "SINGLE_NODE_MULTI_WRITER"),
        ("ReadWriteOncePod", "SINGLE_NODE_WRITER", "SINGLE_NODE_SINGLE_WRITER"),
        ("ReadOnlyMany", "MULTI_NODE_READER_ONLY", "MULTI_NODE_READER_ONLY"),
        ("ReadWriteMany", "MULTI_NODE_MULTI_WRITER", "MULTI_NODE_MULTI_WRITER"),
    ],
)
def test_access_modes_follow_the_drivers_capability(mode, plain, with_multi_writer):
    for extra, wanted in ((set(), plain), ({"SINGLE_NODE_MULTI_WRITER"}, with_multi_writer)):
        [capability] = sent(volume_request(given=options(CAPABILITIES | extra), accessModes=[mode])).volume_capabilities
        assert pb.VolumeCapability.AccessMode.Mode.Name(capability.access_mode.mode) == wanted


@pytest.mark.parametrize(
    ("parameters", "fs_type", "passed"),
    [
        ({}, "ext4", {}),
        ({f"{OURS}fstype": ""}, "ext4", {}),
        ({f"{OURS}fstype": "xfs"}, "xfs", {}),
        ({"fsType": "xfs"}, "xfs", {"fsType": "xfs"}),
    ],
)
def test_the_classs_file_system_wins_and_only_its_old_spelling_is_passed_on(parameters, fs_type, passed):
    request = sent(volume_request(parameters, options(default_fs_type="ext4")))
    assert (request.volume_capabilities[0].mount.fs_type, dict(request.parameters)) == (fs_type, passed)


def test_a_block_volume_has_no_file_system():
    made = volume_request({f"{OURS}fstype": "xfs"}, volumeMode="Block")
    assert (made.fs_type, sent(made).volume_capabilities[0].WhichOneof("access_type")) == ("", "block")


def test_only_a_claim_that_is_nothing_but_read_only_is_published_so():
    given = options(publish_read_only=True)
    assert volume_request(given=given, accessModes=["ReadOnlyMany"]).read_only
    assert not volume_request(given=given, accessModes=["ReadOnlyMany", "ReadWriteOnce"]).read_only
    assert not volume_request(accessModes=["ReadOnlyMany"]).read_only


def test_a_uses_own_secret_wins_over_the_default():
    parameters = {
        **secret("", "shared"),
        **secret("node-stage-", "${pvc.name}-${pvc.annotations['team']}", "${pvc.namespace}"),
        "csiProvisionerSecretName": "${pv.name}",
        "csiProvisionerSecretNamespace": "old",
    }
    made = volume_request(parameters, metadata={"annotations": {"team": "db"}})
    others = ("controller-publish", "controller-expand", "controller-modify", "node-publish", "node-expand")
    assert made.secrets == dict.fromkeys(others, SecretRef("csi", "shared")) | {
        "node-stage": SecretRef("apps", "data-db"),
        "provisioner": SecretRef("old", f"pvc-{UID}"),
    }
    assert set(made.parameters) == {"csiProvisionerSecretName", "csiProvisionerSecretNamespace"}


@pytest.mark.parametrize(
    ("parameters", "text"),
    [
        ({f"{OURS}pvc/name": "forged"}, "unknown parameter"),
        ({f"{OURS}fstype": "xfs", "FSTYPE": "ext4"}, "in both"),
        ({f"{OURS}provisioner-secret-name": "key"}, "must give both"),
        (secret("provisioner-", ""), "neither empty"),
        (secret("provisioner-", "key") | {"csiProvisionerSecretName": "key"}, "old spelling"),
        (secret("provisioner-", "key", "${pvc.name}"), "where it may use"),
        (secret("provisioner-", "key", "${pvc.annotations['team']}"), "where it may use"),
        (secret("provisioner-", "${pvc.uid}"), "where it may use"),
        (secret("provisioner-", "${pvc.annotations['nested']}"), "not a valid name"),
        (secret("provisioner-", "${pvc.annotations['absent']}"), "Add that annotation"),
        (secret("provisioner-", "$unknown"), "where it may use"),
        (secret("provisioner-", "key", "a.b"), "not a valid namespace"),
    ],
)
def test_a_faulty_class_is_refused(parameters, text):
    with pytest.raises(Refusal, match=text):
        volume_request(parameters, metadata={"annotations": {"team": "db", "nested": "${pvc.name}"}})


@pytest.mark.parametrize(
    ("spec", "lacking", "text"),
    [
        ({"selector": {"matchLabels": {"tier": "gold"}}}, "", "selector"),
        ({"size": "8Ei"}, "", "8 EiB"),
        ({"size": "much"}, "", "cannot be read"),
        ({"accessModes": ["Sometimes"]}, "", "unknown"),
        ({"dataSource": RESTORE | {"apiGroup": "example.com"}}, "", "apiGroup"),
        ({}, "CREATE_DELETE_VOLUME", "cannot make volumes"),
        ({"dataSource": RESTORE}, "CREATE_DELETE_SNAPSHOT", "cannot restore"),
        ({"dataSource": {"kind": "PersistentVolumeClaim", "name": "a"}}, "CLONE_VOLUME", "cannot clone"),
        ({"volumeAttributesClassName": "gold"}, "MODIFY_VOLUME", "cannot apply"),
    ],
)
def test_a_claim_that_the_driver_cannot_serve_is_refused(spec, lacking, text):
    with pytest.raises(Refusal, match=text):
        volume_request(given=options(CAPABILITIES - {lacking}), **spec)


def test_of_the_in_tree_plugins_only_portworx_takes_a_source():
    def restores(driver, provisioner):
        storage_class = StorageClass(provisioner=provisioner)
        try:
            return bool(
                build_request(claim(dataSource=RESTORE), storage_class, RequestOptions(driver, CAPABILITIES)).source
            )
        except Refusal as refusal:
            assert f"Use a class whose provisioner is {driver}" in str(refusal)
            return False

    assert [one.name for one in PLUGINS if restores(one.driver, one.name)] == ["kubernetes.io/portworx-volume"]
    assert all(restores(one.driver, one.driver) for one in PLUGINS)


def test_an_attributes_class_is_ignored_while_its_gate_is_off():
    assert not volume_request(
        given=options(attributes_classes=False), volumeAttributesClassName="gold"
    ).attributes_class


def test_a_claims_owner_can_replace_neither_a_parameter_nor_the_metadata():
    given = options(annotation_prefixes=("t", "csi"), label_prefixes=("t",), extra_metadata=True)
    hostile = {"type": "dear", f"{OURS}pv": "x", "csiProvisionerSecretName": "admin"}
    plain = volume_request({"type": "cheap"}, given).parameters
    passed = volume_request({"type": "cheap"}, given, metadata={"annotations": hostile, "labels": hostile}).parameters
    assert plain.items() < passed.items()
    assert all(key.startswith((f"{OURS}pvc/annotations/", f"{OURS}pvc/labels/")) for key in passed.keys() - plain)
    assert volume_request(metadata={"annotations": hostile, "labels": hostile}).parameters == {}


def test_passed_annotations_are_limited_in_bytes():
    with pytest.raises(Refusal, match="the limit is 4,096"):
        volume_request(given=options(annotation_prefixes=("a",)), metadata={"annotations": {"a": "é" * 2048}})


@pytest.mark.parametrize("count", [1, 2, 3, 400, 20_000])
def test_the_spliced_requirement_is_what_protobuf_would_write(count):
    requisite = tuple((("rack", str(number)), ("zone", "a")) for number in range(count))
    requirement = Requirement(requisite, random.Random(count).randrange(count))
    wanted = sent(volume_request())
    for field in ("requisite", "preferred"):
        for place in getattr(requirement, field):
            getattr(wanted.accessibility_requirements, field).add(segments=dict(place))
    assert sent(volume_request(), requirement) == wanted
