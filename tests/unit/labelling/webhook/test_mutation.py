import copy
import itertools
import random

import msgspec
import pytest

from provisioner.errors import Refusal
from provisioner.kube.api.selectors import keys_of, parse_selector, volume_admits
from provisioner.kube.api.types import Volume
from provisioner.labelling.place import place_of
from provisioner.labelling.providers import Disk
from provisioner.labelling.webhook.mutation import mutate
from provisioner.topology.index import NodeFacts, NodeIndex, Registration
from provisioner.topology.policy import Policy
from provisioner.topology.segments import BETA_ZONE, REGION, ZONE
from provisioner.topology.zone_labels import labels_admit
from tests.harness import affinity
from tests.harness.labelling import volume
from tests.unit.manual import example

DRIVER, KEY = "ebs.csi.aws.com", "topology.ebs.csi.aws.com/zone"


def cluster(*nodes, driver=DRIVER):
    index = NodeIndex(driver)
    for number, labels in enumerate(nodes):
        index.set_node(f"n{number}", NodeFacts(labels))
        index.set_registration(f"n{number}", Registration((KEY,) if KEY in labels else None))
    return index


def admit(pv, zones, index, policy=None, region=""):
    place = place_of(Disk([{KEY: zone} for zone in zones], region), index, policy or Policy(), now=1000)
    mutation, result = mutate(msgspec.convert(pv, Volume), place, index), copy.deepcopy(pv)
    for step in mutation.patch:
        _, section, field = step["path"].split("/")
        result[section][field] = step["value"]
    return result, mutation


def admitted(pv, labels):
    own = msgspec.convert(pv, Volume).spec.node_affinity
    return volume_admits(own and own.required, labels) and labels_admit(pv["metadata"]["labels"], labels)


@pytest.mark.parametrize("seed", range(4))
def test_the_result_admits_exactly_the_nodes_that_both_the_pv_and_the_disk_do_and_is_final(seed):
    rng, values = random.Random(seed), {ZONE: "abc", KEY: "abc", BETA_ZONE: "abc", "tier": "xy"}
    nodes = [{ZONE: z, KEY: z, BETA_ZONE: z, "tier": tier, REGION: "r"} for z, tier in itertools.product("abc", "xy")]
    index, policy, outcomes = cluster(*nodes), Policy(translate=bool(seed % 2)), set()

    def expression():
        key, operator = rng.choice(list(values)), rng.choice(["In", "In", "NotIn", "Exists"])
        listed = rng.sample(values[key], rng.randint(1, 2)) if operator != "Exists" else []
        return {"key": key, "operator": operator, "values": listed}

    for _ in range(300):
        terms = [
            {"matchExpressions": [expression() for _ in range(rng.randint(0, 3))]} for _ in range(rng.randint(1, 3))
        ]
        pv = volume("pv", nodeAffinity={"required": {"nodeSelectorTerms": terms}})
        zones = rng.sample("abc", rng.randint(1, 2))
        expected = [admitted(pv, node) and node[KEY] in zones for node in nodes]
        try:
            result, _ = admit(pv, zones, index, policy)
        except Refusal:
            outcomes.add("refused")
            assert not any(expected)
            continue
        outcomes.add("admitted")
        assert [admitted(result, node) for node in nodes] == expected
        assert not admit(result, zones, index, policy)[1].patch
    assert outcomes == {"refused", "admitted"}


def test_without_proof_the_drivers_key_stays_and_a_warning_names_the_node():
    index = cluster({ZONE: "a", KEY: "a"}, {ZONE: "a"})
    result, mutation = admit(volume("pv"), "a", index)
    assert (affinity(result), result["metadata"]["labels"]) == ([{KEY: ["a"]}], {ZONE: "a"})
    assert "node n1" in mutation.warnings[0]


@pytest.mark.parametrize(
    "node", [{ZONE: "a"}, {ZONE: "a", "topology.gke.io/zone": "a"}], ids=["no driver yet", "driver"]
)
def test_a_volume_gets_the_standard_label_and_the_guard_also_if_it_is_restored_before_its_driver(node):
    key = "topology.gke.io/zone"
    index = cluster(node, driver="pd.csi.storage.gke.io")
    index.set_registration("n0", Registration((key,) if key in node else None))
    place = place_of(Disk([{key: "a"}]), index, Policy(), now=1000)
    patch = {step["path"]: step["value"] for step in mutate(msgspec.convert(volume("pv"), Volume), place, index).patch}
    [term] = patch["/spec/nodeAffinity"]["required"]["nodeSelectorTerms"]
    assert term["matchExpressions"] == [
        {"key": ZONE, "operator": "In", "values": ["a"]},
        {"key": key, "operator": "Exists"},
    ]


@pytest.mark.parametrize("node", [{KEY: "a", ZONE: "a"}, {KEY: "a", BETA_ZONE: "a"}, {KEY: "a", ZONE: "other"}])
def test_no_label_is_added_that_would_shut_out_a_node_of_the_disk(node):
    result, _ = admit(volume("pv"), "a", cluster(node), region="r")
    assert admitted(result, node)
    assert REGION not in result["metadata"]["labels"]


def test_a_value_map_gives_the_compute_zones_and_a_narrower_label_stays():
    index = cluster({ZONE: "a", KEY: "nova"}, {ZONE: "b", KEY: "nova"}, driver="other")
    policy = Policy(key_map={KEY: ZONE}, value_map={KEY: {"nova": ("a", "b")}})
    result, _ = admit(volume("pv"), ["nova"], index, policy)
    assert (affinity(result), result["metadata"]["labels"]) == ([{ZONE: ["a", "b"]}], {ZONE: "a__b"})
    assert admit(volume("pv", labels={BETA_ZONE: "a"}), ["nova"], index, policy)[0]["metadata"]["labels"][ZONE] == "a"


def test_without_a_map_the_disks_nodes_give_and_check_the_labels():
    index = cluster({ZONE: "a", KEY: "a", REGION: "r"}, {ZONE: "b", KEY: "nova"}, driver="other")
    assert admit(volume("pv"), "a", index)[0]["metadata"]["labels"] == {ZONE: "a", REGION: "r"}
    assert admit(volume("pv"), ["nova"], index)[0]["metadata"]["labels"] == {}
    with pytest.raises(Refusal, match="contradicts"):
        admit(volume("pv", labels={ZONE: "a"}), ["nova"], index)


def test_a_disk_without_topology_changes_nothing_and_a_bad_one_is_refused():
    assert not admit(volume("pv", labels={ZONE: "a"}), [], cluster())[1].patch
    with pytest.raises(Refusal, match="not a valid label value"):
        admit(volume("pv"), ["no zone"], cluster())


def test_a_zone_without_nodes_is_admitted_with_a_warning():
    result, mutation = admit(volume("pv"), "b", cluster({ZONE: "a", KEY: "a"}))
    assert affinity(result) == [{ZONE: ["b"]}]
    assert mutation.warnings == [f"No node can use this PV now: its disk is in {ZONE}=b."]


@pytest.mark.parametrize("translate", [True, False])
def test_without_a_map_the_disks_nodes_check_the_affinity_too(translate):
    index = cluster({ZONE: "a", KEY: "one"}, {ZONE: "b", KEY: "two"}, driver="other")
    policy = Policy(translate=translate)
    with pytest.raises(Refusal, match="affinity contradicts"):
        admit(volume("pv", terms=[{ZONE: ["a"]}]), ["two"], index, policy)
    waiting, _ = admit(volume("pv", terms=[{ZONE: ["b"], "disk": ["ssd"]}]), ["two"], index, policy)
    assert affinity(waiting) == [{ZONE: ["b"], "disk": ["ssd"], KEY: ["two"]}]


def test_the_nodes_in_one_zone_of_a_regional_disk_do_not_speak_for_the_other():
    index = cluster({ZONE: "a", KEY: "one"}, driver="other")
    _, mutation = admit(volume("pv", labels={ZONE: "b"}, terms=[{ZONE: ["b"]}]), ["one", "two"], index)
    assert "No node can use this PV now" in mutation.warnings[0]


def test_a_driver_with_topology_that_names_no_place_gives_a_warning():
    index = cluster({KEY: "a"})
    assert "does not say where this disk is" in admit(volume("pv"), [], index)[1].warnings[0]
    assert not admit(volume("pv", terms=[{KEY: ["a"]}]), [], index)[1].warnings
    assert not admit(volume("pv"), [], cluster({ZONE: "a"}))[1].warnings


def test_labels_that_shut_out_every_node_of_the_affinity_give_a_warning():
    index = cluster({ZONE: "a", KEY: "a"}, {ZONE: "b", KEY: "b"})
    _, mutation = admit(volume("pv", labels={ZONE: "a"}, terms=[{ZONE: ["b"]}]), "ab", index)
    assert "labels shut out" in mutation.warnings[0]


def test_match_fields_are_passed_over_as_the_scheduler_does():
    term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": ["n1"]}]}
    pv = volume("pv", nodeAffinity={"required": {"nodeSelectorTerms": [term]}})
    nodes = [{ZONE: "a", KEY: "a"}, {ZONE: "b", KEY: "b"}]
    result, mutation = admit(pv, "a", cluster(*nodes))
    assert [admitted(pv, node) for node in nodes] == [True, True]
    assert [admitted(result, node) for node in nodes] == [True, False]
    assert "ignores matchFields" in mutation.warnings[0]


@pytest.mark.parametrize("terms", [[], [{ZONE: ["a"]}], [{ZONE: ["a", "b"]}]])
def test_a_translated_volume_admits_no_node_that_the_preset_excludes(terms):
    worker, fargate = {ZONE: "a", KEY: "a"}, {ZONE: "a", "eks.amazonaws.com/compute-type": "fargate"}
    index = cluster(worker, fargate)
    result, mutation = admit(volume("pv", terms=terms), "a", index)
    assert (admitted(result, worker), admitted(result, fargate), mutation.warnings) == (True, False, [])
    assert KEY not in affinity_keys(result)
    assert not admit(result, "a", index)[1].patch


@pytest.mark.parametrize("zones", ["a", ""])
@pytest.mark.parametrize("terms", [[], [{KEY: ["a"]}], [{ZONE: ["a"]}]])
def test_the_node_selector_is_added_to_every_term(zones, terms):
    worker, edge = {ZONE: "a", KEY: "a"}, {ZONE: "a", KEY: "a", "edge": "yes"}
    index, policy = cluster(worker, edge), Policy(node_selector=parse_selector("!edge"))
    result, _ = admit(volume("pv", terms=terms), zones, index, policy)
    assert (admitted(result, worker), admitted(result, edge)) == (True, False)
    assert not admit(result, zones, index, policy)[1].patch


def affinity_keys(pv):
    return keys_of(msgspec.convert(pv, Volume).spec.node_affinity.required)


def test_the_refusal_in_the_manual_is_a_real_one():
    index = cluster({ZONE: "us-east-1b", KEY: "us-east-1b"})
    with pytest.raises(Refusal) as refusal:
        admit(volume("data", labels={ZONE: "us-east-1a"}), ["us-east-1b"], index)
    shown = example("labelling.md", "What it does with a PV")
    assert shown.split() == f"PV data is refused. {refusal.value}".split()
