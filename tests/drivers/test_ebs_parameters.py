import pytest
from csi_provisioner_drivers.ebs.parameters import volume_class
from csi_provisioner_drivers.spec import GIB, Status

from provisioner.csi import csi_pb2 as csi


@pytest.mark.parametrize(
    ("kind", "required", "limit", "gib"),
    [
        ("gp3", 1, 0, 1),
        ("gp3", GIB + 1, 0, 2),
        ("gp3", 0, 5 * GIB, 1),
        ("gp3", 65_536 * GIB, 0, 65_536),
        ("st1", GIB, 0, 125),
        ("gp3", GIB + 1, 2 * GIB - 1, None),
        ("gp3", 0, 1000, None),
        ("st1", GIB, 100 * GIB, None),
        ("standard", 1025 * GIB, 0, None),
    ],
)
def test_sizes_round_up_within_the_limits(kind, required, limit, gib):
    wanted, size = volume_class("disk", {"type": kind}), csi.CapacityRange(required_bytes=required, limit_bytes=limit)
    if gib:
        assert wanted.gib(size) == gib
    else:
        with pytest.raises(Status, match="OUT_OF_RANGE"):
            wanted.gib(size)


@pytest.mark.parametrize(
    ("parameters", "gib", "iops"),
    [
        ({}, 10, 0),
        ({"iops": "3000"}, 1, 3000),
        ({"iopsPerGB": "10"}, 1, 3000),
        ({"type": "gp2", "iopsPerGB": "10"}, 100, 0),
        ({"type": "io1", "iopsPerGB": "10"}, 100, 1000),
        ({"type": "io1", "iopsPerGB": "60"}, 100, 5000),
        ({"type": "io1", "iopsPerGB": "50"}, 2000, 64_000),
        ({"TYPE": "IO1", "iopspergb": "10", "allowautoiopspergbincrease": "true"}, 4, 100),
    ],
)
def test_iops_stay_within_what_ec2_takes(parameters, gib, iops):
    assert volume_class("disk", parameters).iops_at(gib) == iops


@pytest.mark.parametrize(
    ("parameters", "saying"),
    [
        ({"type": "ssd"}, "'ssd'"),
        ({"tpye": "gp3"}, "'tpye'"),
        ({"type": "gp3", "Type": "gp2"}, "twice"),
        ({"type": "io2"}, "needs iops"),
        ({"type": "gp2", "iops": "100"}, "takes no iops"),
        ({"type": "gp2", "throughput": "125"}, "takes no throughput"),
        ({"type": "io1", "iopsPerGB": "1"}, "allowAutoIOPSPerGBIncrease"),
        ({"type": "io1", "iops": "501"}, "100 to 500"),
        ({"iops": "3000", "iopsPerGB": "1"}, "both"),
        ({"iops": "-1"}, "whole number"),
        ({"throughput": "100"}, "125 to 2000"),
        ({"throughput": "1000"}, "4000 IOPS"),
        ({"encrypted": "yes"}, "'yes'"),
        ({"kmsKeyId": "alias/a"}, "needs encrypted"),
        ({"tagSpecification_1": "team"}, "KEY=VALUE"),
        ({"tagSpecification_1": "CSIVolumeName=other"}, "reserved"),
        ({"tagSpecification_1": "AWS:a=b"}, "reserved"),
        ({"tagSpecification_1": "a=" + "b" * 257}, "too long"),
        ({f"tagSpecification_{n}": f"k{n}=v" for n in range(49)}, "50 tags"),
    ],
)
def test_what_ec2_would_refuse_is_invalid_and_explained(parameters, saying):
    with pytest.raises(Status, match=f"INVALID_ARGUMENT.*{saying}"):
        volume_class("disk", parameters).iops_at(10)


def test_a_claims_annotations_and_labels_are_accepted_and_change_nothing():
    passed = {"csi.storage.k8s.io/pvc/annotations/type": "io2", "csi.storage.k8s.io/pvc/labels/example.com/team": "a"}
    assert volume_class("name", passed) == volume_class("name", {})
