import msgspec
import pytest
from msgspec.structs import replace

from provisioner.csi import csi_pb2 as pb
from provisioner.devcluster.objects import DRIVER, affinity
from provisioner.kube.api.selectors import parse_selector
from provisioner.kube.api.types import Volume
from provisioner.topology.index import NodeFacts, NodeIndex, Registration
from provisioner.topology.original import ORIGINAL_TOPOLOGY
from provisioner.topology.policy import Policy
from provisioner.topology.segments import REGION, ZONE, segment
from provisioner.topology.translation import Translation
from provisioner.volumes import pv
from provisioner.volumes.records import reachable, segments_of
from tests.unit.volumes.samples import UID, options, volume_request

MAPPED = Policy(key_map={"zone": ZONE})


def stored(made, *segments, **fields):
    volume = pb.Volume(volume_id="vol-1", accessible_topology=[{"segments": one} for one in segments], **fields)
    place = pv.locate(made, pv.reported_segments(made, volume), NodeIndex(DRIVER), MAPPED, 0)
    return pv.build_volume(made, volume, place, DRIVER, "run-1")


@pytest.mark.parametrize(("reported", "size"), [(0, "1Gi"), (3 << 30, "3Gi"), ((1 << 30) + 1, "1073741825")])
def test_a_pv_has_the_size_that_the_driver_gave(reported, size):
    assert stored(volume_request(), capacity_bytes=reported)["spec"]["capacity"] == {"storage": size}


def test_a_pv_names_its_claim_its_secrets_and_the_drivers_context():
    default = {"csi.storage.k8s.io/secret-name": "key", "csi.storage.k8s.io/secret-namespace": "csi"}
    made = stored(volume_request(default), volume_context={"pool": "7"})
    source, reference = made["spec"]["csi"], {"name": "key", "namespace": "csi"}

    assert (made["apiVersion"], made["kind"]) == ("v1", "PersistentVolume")
    assert made["spec"]["claimRef"].uid == UID
    assert source["volumeAttributes"] == {"pool": "7", "storage.kubernetes.io/csiProvisionerIdentity": "run-1"}
    uses = ("controllerPublish", "controllerExpand", "nodeStage", "nodePublish", "nodeExpand")
    assert [source[f"{use}SecretRef"] for use in uses] == [reference] * 5
    assert made["metadata"]["annotations"] == {"pv.kubernetes.io/provisioned-by": DRIVER} | {
        f"volume.kubernetes.io/{use}-secret-{part}": value
        for use in ("provisioner-deletion", "controller-modify")
        for part, value in reference.items()
    }


def test_empty_and_repeated_segments_add_no_term():
    assert "nodeAffinity" not in stored(volume_request(), {})["spec"]
    assert affinity(stored(volume_request(), {}, {"rack": "1"}, {"rack": "1"})) == [{"rack": ["1"]}]


def test_topology_in_a_reply_is_ignored_while_topology_is_off():
    assert "nodeAffinity" not in stored(volume_request(given=options(topology=False)), {"not a key": "a"})["spec"]


def test_a_volume_is_translated_only_if_the_drivers_words_fit_an_annotation():
    small, huge = (
        stored(volume_request(), {"zone": "a"}),
        stored(volume_request(), *({"zone": f"{n:063}"} for n in range(3000))),
    )
    assert (affinity(small), small["metadata"]["annotations"][ORIGINAL_TOPOLOGY]) == ([{ZONE: ["a"]}], '[{"zone":"a"}]')
    assert set(affinity(huge)[0]) == {"zone"} and ORIGINAL_TOPOLOGY not in huge["metadata"]["annotations"]


def with_selector(request, driver, segments, **policy):
    policy = Policy(node_selector=parse_selector("pool=storage"), **policy)
    location = pv.locate(request, [segment(one) for one in segments], NodeIndex(driver), policy, 0)
    return pv.build_volume(request, pb.Volume(volume_id="vol-1"), location, driver, "run-1")


def test_an_in_tree_pv_gets_the_node_selector_beside_its_plugins_labels():
    request = replace(volume_request(), provisioner="kubernetes.io/aws-ebs")
    made = with_selector(request, "ebs.csi.aws.com", [{"topology.ebs.csi.aws.com/zone": "us-east-1a"}])
    assert affinity(made) == [{ZONE: ["us-east-1a"], REGION: ["us-east-1"], "pool": ["storage"]}]


def test_a_per_node_sidecar_knows_its_pv_in_spite_of_the_node_selector():
    made = msgspec.convert(
        msgspec.to_builtins(with_selector(volume_request(), DRIVER, [{"node": "a"}], per_node=True)), Volume
    )
    assert [node for node in "ab" if reachable(made, {"node": node})] == ["a"]
    assert segments_of(made) == [(("node", "a"),)]


def test_a_volume_in_a_storage_zone_is_told_the_maps_that_reach_it():
    index = NodeIndex(DRIVER)
    for zone in "ab":
        index.set_node(zone, NodeFacts({"zone": zone, ZONE: zone}))
        index.set_registration(zone, Registration(("zone",)))

    def warnings(policy):
        return pv.place_warnings(
            volume_request(), pv.locate(volume_request(), [(("zone", "nova"),)], index, policy, 0), index, policy
        )

    [(reason, message)] = warnings(Policy())
    assert reason == "VolumeUnreachable"
    assert f"--topology-key-map=zone={ZONE} --topology-value-map='zone:nova=a|b'" in message
    assert not warnings(Policy(key_map={"zone": ZONE}, value_map={"zone": {"nova": ("a", "b")}}))


@pytest.mark.parametrize(
    ("policy", "labels"), [(Policy(), {ZONE: "a"}), (Policy(translate=False), None), (Policy(per_node=True), None)]
)
def test_a_pv_is_labelled_with_its_zone_only_by_a_central_sidecar_that_translates(policy, labels):
    location = pv.locate(volume_request(), [((ZONE, "a"),)], NodeIndex(DRIVER), policy, 0)
    assert pv.build_volume(volume_request(), pb.Volume(), location, DRIVER, "run-1")["metadata"].get("labels") == labels


def test_an_in_tree_pv_is_left_to_its_plugin_and_records_its_place_beside_a_node_selector():
    request, place = (
        replace(volume_request(), provisioner="kubernetes.io/aws-ebs"),
        {"topology.ebs.csi.aws.com/zone": "us-east-1a"},
    )
    policy = Policy(key_map=dict.fromkeys(place, ZONE))
    location = pv.locate(request, [segment(place)], NodeIndex("ebs.csi.aws.com"), policy, 0)
    assert not location.translation.changed and not location.labels
    assert ORIGINAL_TOPOLOGY in with_selector(request, "ebs.csi.aws.com", [place])["metadata"]["annotations"]


def test_an_empty_segment_is_no_place():
    reply = pb.Volume(accessible_topology=[{"segments": {}}, {"segments": {"rack": "1"}}])
    assert pv.reported_segments(volume_request(), reply) == [(("rack", "1"),)]


@pytest.mark.parametrize(
    ("zones", "node", "reasons"),
    [("", "a", []), ("a", "a", []), ("b", "", []), ("b", "a", ["VolumeUnreachable"]), ("z", "", ["VolumeUnreachable"])],
)
def test_a_claim_is_warned_only_if_its_node_or_every_node_cannot_reach_the_volume(zones, node, reasons):
    index, request = NodeIndex(DRIVER), replace(volume_request(), node=node)
    for zone in "ab":
        index.set_node(zone, NodeFacts({ZONE: zone}))
        index.set_registration(zone, Registration((ZONE,)))
    location = pv.locate(request, [((ZONE, zone),) for zone in zones], index, Policy(), 0)
    warnings = pv.place_warnings(request, location, index, Policy())
    assert [warning.reason for warning in warnings] == reasons
    assert "--topology-key-map" not in str(warnings)


def test_a_claim_is_told_why_its_pv_keeps_the_drivers_key():
    location = pv.VolumeLocation([], Translation((), None, objections=("Two nodes disagree.",)), {})
    [(reason, message)] = pv.place_warnings(volume_request(), location, NodeIndex(DRIVER), MAPPED)
    assert reason == "TopologyNotTranslated" and "Two nodes disagree." in message
