import msgspec
import pytest

from provisioner.kube.api.selectors import parse_selector, volume_admits
from provisioner.kube.api.types import CSINode, Volume
from provisioner.labelling.indexes import Indexes
from provisioner.repair.replace import manifests
from provisioner.repair.upgrade.vendor_keys import Ineligible, replacement_for, required_of, vendor_keys
from provisioner.topology.index import NodeFacts
from provisioner.topology.policy import Policy
from provisioner.topology.segments import BETA_ZONE, HOSTNAME, ZONE
from tests.harness import affinity
from tests.harness.labelling import volume

EBS, EBS_ZONE = "ebs.csi.aws.com", "topology.ebs.csi.aws.com/zone"
MAPPED = Policy(key_map={"x/zone": ZONE, "x/box": HOSTNAME})


def slim(pv):
    return msgspec.convert(pv, Volume)


def converted(pv, policy, indexes=None):
    return manifests.changed(pv, replacement_for(slim(pv), indexes or Indexes(), policy, 1000).change)


def signed(identity):
    attributes = {"storage.kubernetes.io/csiProvisionerIdentity": identity}
    source = {"csi": {"driver": "lvm-x", "volumeHandle": "1", "volumeAttributes": attributes}}
    return volume("pv", source=source, terms=[{"x/zone": ["a"]}])


def test_only_a_drivers_own_zone_keys_count_as_vendor_keys():
    keys = [ZONE, BETA_ZONE, HOSTNAME, "topology.gke.io/zone", "csi.hetzner.cloud/location", "x.io/dc"]
    pv = slim(volume("pv", terms=[{key: ["a"] for key in keys}]))
    assert vendor_keys(pv, Policy(key_map={"x.io/dc": ZONE})) == sorted(keys[3:])


def test_alternatives_stay_apart_and_the_drivers_segments_are_recorded():
    new = converted(volume("pv", terms=[{"x/zone": ["a"], "r": ["1"]}, {"x/zone": ["b"], "r": ["2"]}]), MAPPED)
    assert affinity(new) == [{"r": ["1"], ZONE: ["a"]}, {"r": ["2"], ZONE: ["b"]}]
    assert new["metadata"]["labels"] == {ZONE: "a__b"}
    assert list(new["metadata"]["annotations"].values()) == ['[{"r":"1","x/zone":"a"},{"r":"2","x/zone":"b"}]']


def test_a_converted_volume_keeps_off_the_nodes_that_the_preset_and_the_selector_exclude():
    nodes = {
        "worker": {ZONE: "a", EBS_ZONE: "a"},
        "fargate": {ZONE: "a", "eks.amazonaws.com/compute-type": "fargate"},
        "edge": {ZONE: "a", "edge": "yes"},
    }
    indexes, policy = Indexes(), Policy(node_selector=parse_selector("!edge"))
    for name, labels in nodes.items():
        indexes.set_node(name, None, NodeFacts(labels))
    registered = {"spec": {"drivers": [{"name": EBS, "topologyKeys": [EBS_ZONE]}]}}
    indexes.set_csi_node("worker", None, msgspec.convert(registered, CSINode))
    new = slim(converted(volume("pv", driver=EBS, terms=[{EBS_ZONE: ["a"]}]), policy, indexes))
    assert [name for name, labels in nodes.items() if volume_admits(required_of(new), labels)] == ["worker"]
    assert vendor_keys(new, policy) == []


def test_a_node_selector_alone_is_no_reason_to_re_create_a_volume():
    with pytest.raises(Ineligible, match="No label is known to stand for y/zone"):
        converted(volume("pv", terms=[{"y/zone": ["a"]}]), Policy(node_selector=parse_selector("!edge")))


@pytest.mark.parametrize(
    ("pv", "reason"),
    [
        (volume("pv", driver=EBS, terms=[{EBS_ZONE: ["a"]}]), "nothing shows that the two agree"),
        (signed("1700000000000-42-lvm-x-worker-1"), "per-node driver"),
        (volume("pv", terms=[{"x/zone": ["a"], "topology.topolvm.io/node": ["n1"]}]), "per-node driver"),
        (volume("pv", terms=[{"x/box": ["n1"]}]), "per-node driver"),
        (volume("pv", terms=[{"x/zone": ["a"]}]) | {"status": {"phase": "Released"}}, "claim has been deleted"),
        (volume("pv", terms=[{key: list("abcdefghij") for key in ("x/zone", *"12345")}]), "combinations"),
    ],
)
def test_what_is_left_alone(pv, reason):
    with pytest.raises(Ineligible, match=reason):
        converted(pv, MAPPED)


def test_a_central_sidecars_signature_is_not_taken_for_a_nodes():
    assert affinity(converted(signed("1700000000000-42-lvm-x"), MAPPED)) == [{ZONE: ["a"]}]
