import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import replace

import pytest
from botocore.exceptions import NoCredentialsError
from csi_provisioner_drivers.ebs.consistency import Timing
from csi_provisioner_drivers.ebs.driver import EbsDriver
from csi_provisioner_drivers.ebs.ec2 import Ec2
from csi_provisioner_drivers.ebs.main import main

from tests.drivers.client import GIB, MANY_NODES, Client, fails, from_snapshot, running, segments
from tests.drivers.conformance import ZONES, Conformance
from tests.drivers.strict_ec2 import StrictEc2, answer, in_state, lose_reply, refuse, show_nothing

ZONE = "topology.ebs.csi.aws.com/zone"
QUICK = Timing(wait=20, lag=20, first_poll=0.001, slowest_poll=0.02)


@pytest.fixture(scope="module")
def shared(moto_server):
    """Building EC2 clients is slow, so the tests share them."""
    session = moto_server.session()
    return StrictEc2(session), Ec2(session, moto_server.url)


@pytest.fixture
def aws(shared, moto):
    shared[0].reset()
    return shared[0]


@pytest.fixture
def start(shared, aws):
    """Starts a driver that remembers nothing, as after a restart, and returns its client."""
    with ExitStack() as stack:

        def start(**timing):
            socket = stack.enter_context(tempfile.TemporaryDirectory()) + "/csi.sock"
            driver = EbsDriver(shared[1], replace(QUICK, **timing))
            driver.start(socket)
            stack.callback(driver.stop)
            return stack.enter_context(Client(socket))

        yield start


@pytest.fixture
def client(start):
    return start()


def ids(moto):
    return [volume["VolumeId"] for volume in moto.volumes()]


class TestConformance(Conformance):
    zone_key = ZONE

    @pytest.fixture
    def nodes(self, moto):
        return [moto.run_instance(ZONES[0]) for _ in range(2)]


def test_parameters_and_metadata_reach_ec2(client, moto):
    parameters = {
        "iops": "4000",
        "Throughput": "250",
        "encrypted": "true",
        "kmsKeyId": "alias/data",
        "tagSpecification_1": "team=a=b",
        "csi.storage.k8s.io/pvc/name": "data",
        "csiProvisionerSecretName": "unused",
    }
    volume = client.create(size=9 * GIB + 1, parameters=parameters)
    assert client.create(size=9 * GIB + 1, parameters=parameters) == volume
    (made,) = moto.volumes()
    assert [made[key] for key in ("Size", "VolumeType", "Iops", "Throughput", "KmsKeyId")] == [
        10,
        "gp3",
        4000,
        250,
        "alias/data",
    ]
    assert {tag["Key"]: tag["Value"] for tag in made["Tags"]} == {
        "CSIVolumeName": "disk",
        "ebs.csi.aws.com/cluster": "true",
        "kubernetes.io/created-for/pvc/name": "data",
        "team": "a=b",
    }


def test_the_standard_zone_key_counts_and_the_os_does_not(client):
    place = {"topology.kubernetes.io/zone": ZONES[1], "kubernetes.io/os": "linux"}
    assert segments(client.create(requisite=[place])) == [{ZONE: ZONES[1]}]
    with fails("INVALID_ARGUMENT", "rack"):
        client.create("other", requisite=[{"rack": "1"}])


def test_it_does_no_node_work(client):
    with fails("UNIMPLEMENTED"):
        client.NodeGetInfo()


def test_sharing_and_cloning_are_refused(client):
    volume = client.create()
    assert client.ValidateVolumeCapabilities(volume_id=volume.volume_id, volume_capabilities=[MANY_NODES]).message
    for fields in ({"volume_capabilities": [MANY_NODES]}, {"volume_content_source": {"volume": {"volume_id": "v"}}}):
        with fails("INVALID_ARGUMENT"):
            client.create("other", **fields)


@pytest.mark.parametrize(
    ("reason", "status", "code"),
    [
        ("RequestLimitExceeded", 503, "UNAVAILABLE"),
        ("InternalError", 500, "UNAVAILABLE"),
        ("408", 408, "UNAVAILABLE"),
        ("InsufficientVolumeCapacity", 500, "RESOURCE_EXHAUSTED"),
        ("VolumeLimitExceeded", 400, "RESOURCE_EXHAUSTED"),
        ("UnauthorizedOperation", 403, "PERMISSION_DENIED"),
        ("AuthFailure", 401, "UNAUTHENTICATED"),
        ("InvalidParameterCombination", 400, "INVALID_ARGUMENT"),
        ("InvalidSnapshot.NotFound", 400, "NOT_FOUND"),
        ("SomethingNew", 400, "INTERNAL"),
    ],
)
def test_ec2_errors_keep_their_meaning(client, aws, reason, status, code):
    aws.script("CreateVolume", refuse(reason, status=status))
    with fails(code, reason):
        client.create()


def test_missing_credentials_are_explained(client, aws):
    def step(_):
        raise NoCredentialsError

    aws.script("DescribeVolumes", step)
    with fails("UNAUTHENTICATED", "AWS_ACCESS_KEY_ID"):
        client.create()


def test_a_lost_reply_a_restart_and_a_late_tag_make_one_volume(start, aws, moto):
    aws.script("CreateVolume", lose_reply)
    with fails("UNAVAILABLE"):
        start().create()
    aws.script("DescribeVolumes", show_nothing)
    assert [start().create().volume_id] == ids(moto)
    assert len(aws.calls["CreateVolume"]) == 2


def test_a_changed_request_and_a_late_tag_make_no_second_volume(start, aws, moto):
    first = start().create(requisite=[{ZONE: ZONES[0]}])
    aws.script("DescribeVolumes", *[show_nothing] * 3)
    with fails("ALREADY_EXISTS", "zone"):
        start().create(requisite=[{ZONE: ZONES[1]}])
    assert ids(moto) == [first.volume_id]


def test_no_error_is_final_while_a_volume_may_exist(client, aws, moto):
    denied = refuse("UnauthorizedOperation", status=403)
    aws.script("DescribeVolumes", answer, denied, denied, show_nothing)
    aws.script("CreateVolume", answer, denied)
    for _ in range(3):
        with fails("UNAVAILABLE", "UnauthorizedOperation"):
            client.create()
    assert [client.create().volume_id] == ids(moto)


def test_errors_are_final_again_once_a_volume_would_have_shown(start, aws):
    client = start(lag=0)
    aws.script("CreateVolume", refuse("InternalError", status=500), refuse("VolumeLimitExceeded"))
    for code in ("UNAVAILABLE", "RESOURCE_EXHAUSTED"):
        with fails(code):
            client.create()


def test_create_waits_through_late_reads_until_available(client, aws, moto):
    missing = refuse("InvalidVolume.NotFound")
    aws.script("DescribeVolumes", answer, missing, missing, in_state("creating"), in_state("creating"))
    assert [client.create().volume_id] == ids(moto)
    assert len(aws.calls["DescribeVolumes"]) == 6


def test_a_slow_volume_is_kept_for_the_retry(start, aws, moto):
    aws.always["DescribeVolumes"] = in_state("creating")
    with fails("DEADLINE_EXCEEDED"):
        start(wait=0.2).create()
    aws.always.clear()
    made = ids(moto)
    assert [start().create().volume_id] == made


@pytest.mark.parametrize("size", [GIB, 2 * GIB])
def test_a_name_can_be_used_again_and_again_across_restarts(start, moto, size):
    for _ in range(3):
        client = start()
        client.DeleteVolume(volume_id=client.create().volume_id)
    assert [start(lag=0.05).create(size=size).volume_id] == ids(moto)


def test_a_volume_just_deleted_is_not_handed_out_from_a_stale_read(client, aws, moto):
    first = client.create()
    stale = moto.ec2.describe_volumes()
    client.DeleteVolume(volume_id=first.volume_id)
    aws.script("DescribeVolumes", lambda _: stale)
    assert [client.create().volume_id] == ids(moto) != [first.volume_id]


def test_a_failed_volume_is_removed_and_its_name_still_works(client, aws, moto):
    aws.script("DescribeVolumes", answer, in_state("error"))
    with fails("INTERNAL", "failed"):
        client.create()
    assert ids(moto) == []
    assert [client.create().volume_id] == ids(moto)


def test_a_failed_volume_that_cannot_be_removed_is_not_forgotten(client, aws):
    aws.script("DescribeVolumes", answer, in_state("error"))
    aws.script("DeleteVolume", refuse("UnauthorizedOperation", status=403))
    with fails("UNAVAILABLE"):
        client.create()


def test_a_volume_that_ec2_drops_points_at_the_kms_key(client, aws, moto):
    def drop(proceed):
        reply = proceed()
        moto.ec2.delete_volume(VolumeId=reply["VolumeId"])
        return reply

    aws.script("CreateVolume", drop)
    with fails("INTERNAL", "KMS key"):
        client.create()
    assert [client.create().volume_id] == ids(moto)


def test_a_volume_being_deleted_counts_as_deleted(client, aws):
    volume = client.create()
    aws.always["DeleteVolume"] = refuse("IncorrectState")
    with fails("FAILED_PRECONDITION"):
        client.DeleteVolume(volume_id=volume.volume_id)
    aws.always["DescribeVolumes"] = in_state("deleting")
    client.DeleteVolume(volume_id=volume.volume_id)
    assert client.volume_ids() == []


def test_an_in_tree_id_deletes_its_volume(client, moto):
    client.DeleteVolume(volume_id=f"aws://{ZONES[0]}/{client.create().volume_id}")
    assert ids(moto) == []


def test_every_ec2_page_is_read_even_after_an_empty_one(client, aws, moto):
    made = sorted(client.create(name).volume_id for name in "ab")
    one, two = moto.volumes()
    pages = [{"Volumes": [one], "NextToken": "1"}, {"Volumes": [], "NextToken": "2"}, {"Volumes": [two]}]
    aws.script("DescribeVolumes", *[lambda _, page=page: page for page in pages])
    assert client.volume_ids() == made
    assert aws.calls["DescribeVolumes"][-1] == {"Filters": [], "MaxResults": 500, "NextToken": "2"}


def test_late_reads_and_a_lost_reply_make_one_snapshot(client, aws):
    volume = client.create()
    aws.script("CreateSnapshot", lose_reply)
    aws.script("DescribeSnapshots", answer, show_nothing, answer, show_nothing)
    for code in ("UNAVAILABLE", "ABORTED"):
        with fails(code):
            client.snapshot(volume)
    assert client.snapshot(volume) == client.snapshot(volume)
    assert len(aws.calls["CreateSnapshot"]) == 1


def test_a_snapshot_is_of_no_use_until_it_completes(client, aws):
    volume = client.create()
    aws.always["CreateSnapshot"] = aws.always["DescribeSnapshots"] = in_state("pending")
    snapshot = client.snapshot(volume)
    assert not snapshot.ready_to_use
    with fails("FAILED_PRECONDITION", "pending"):
        client.create("copy", volume_content_source=from_snapshot(snapshot.snapshot_id))
    aws.always["DescribeSnapshots"] = in_state("error")
    with fails("INTERNAL", "failed"):
        client.snapshot(volume)
    assert not client.ListSnapshots().entries


def test_attaching_needs_the_same_zone_and_finds_a_free_device(client, aws, moto):
    node = moto.run_instance(ZONES[0])
    a, b, far = (
        client.create(name, requisite=[{ZONE: zone}]) for name, zone in zip("abc", ZONES[:1] + ZONES, strict=False)
    )
    with fails("FAILED_PRECONDITION", ZONES[1]):
        client.attach(far, node)
    aws.script("AttachVolume", answer, refuse("InvalidParameterValue", "Attachment point is already in use"))
    assert [client.attach(each, node).publish_context["devicePath"] for each in (a, b)] == ["/dev/xvdaa", "/dev/xvdac"]
    aws.script("AttachVolume", refuse("AttachmentLimitExceeded"))
    with fails("RESOURCE_EXHAUSTED"):
        client.attach(client.create("d", requisite=[{ZONE: ZONES[0]}]), node)


def test_detach_is_not_reported_before_it_happened(start, aws, moto):
    client, node = start(wait=0.3), moto.run_instance(ZONES[0])
    volume = start().create(requisite=[{ZONE: ZONES[0]}])
    start().attach(volume, node)
    aws.always["DetachVolume"] = lambda _: {}
    with fails("DEADLINE_EXCEEDED"):
        client.ControllerUnpublishVolume(volume_id=volume.volume_id, node_id=node)


def test_the_command_follows_the_aws_variables(moto):
    env = moto.env | {"AWS_REGION": moto.region, "AWS_DEFAULT_REGION": "eu-west-1"}
    with tempfile.TemporaryDirectory() as folder, running("csi-ebs-driver", f"{folder}/csi.sock", env=env) as client:
        assert [client.create().volume_id] == ids(moto)


def test_a_bad_aws_configuration_is_explained(monkeypatch, tmp_path, capsys):
    monkeypatch.delenv("AWS_DEFAULT_REGION")
    assert main([f"--endpoint={tmp_path}/s"]) == 2
    assert "--region" in capsys.readouterr().err
    monkeypatch.setenv("AWS_PROFILE", "absent")
    assert main([f"--endpoint={tmp_path}/s", "--region=us-east-1"]) == 2
    assert "absent" in capsys.readouterr().err


def test_without_boto3_the_command_names_the_extra(tmp_path):
    code = (
        "import sys; sys.modules['boto3'] = None; from csi_provisioner_drivers.ebs.main import main; sys.exit(main())"
    )
    result = subprocess.run([sys.executable, "-c", code, f"--endpoint={tmp_path}/s"], capture_output=True, text=True)
    assert result.returncode == 2
    assert "csi-provisioner[ebs]" in result.stderr


def test_a_volume_for_an_outpost_is_made_there_and_says_so(start, aws):
    arn = "arn:aws:outposts:us-east-1:111122223333:outpost/op-0123"
    parts = {"partition": "aws", "region": "us-east-1", "account-id": "111122223333", "outpost-id": "op-0123"}
    outpost = {ZONE: "us-east-1a"} | {f"topology.ebs.csi.aws.com/{part}": value for part, value in parts.items()}
    client = start()

    client.create("regional", requisite=[{ZONE: "us-east-1a"}])
    assert "OutpostArn" not in aws.calls["CreateVolume"][0]
    with fails("ALREADY_EXISTS", "Outpost"):
        client.create("regional", requisite=[outpost])
    with fails("INVALID_ARGUMENT", "account-id"):
        client.create("partial", requisite=[{key: value for key, value in outpost.items() if "account" not in key}])

    def on_the_outpost(proceed):
        """moto does not store the ARN."""
        reply = proceed()
        for volume in reply.get("Volumes", [reply]):
            volume["OutpostArn"] = arn
        return reply

    aws.always |= {"CreateVolume": on_the_outpost, "DescribeVolumes": on_the_outpost}
    volume = client.create("local", requisite=[{ZONE: "us-east-1b"}, outpost], preferred=[outpost])
    assert aws.calls["CreateVolume"][-1]["OutpostArn"] == arn
    assert segments(volume) == [outpost]
    assert segments(client.ControllerGetVolume(volume_id=volume.volume_id).volume) == [outpost]
