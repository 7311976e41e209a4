"""Each refusal names its cause and its way out, and tells the sidecar which node to watch and when to give up on it."""

import pytest

from provisioner.errors import Refusal
from provisioner.kube.api.selectors import parse_selector
from provisioner.topology.index import NodeFacts
from provisioner.topology.policy import Policy
from provisioner.topology.requirement import DriverMissing, NodeGone, NodeTrouble, check_selector, requirement
from provisioner.topology.segments import ZONE
from tests.unit.topology.clusters import DRIVER, KEY, RACK, index_of, placement, zonal

AUTO, OFF = Policy(), Policy(translate=False)
NO_METAL = Policy(node_selector=parse_selector("!metal"))
NODES = zonal("a") | {
    "bare": ({}, None),
    "keyless": ({}, ()),
    "unlabelled": ({KEY: "a"}, [KEY, RACK]),
    "metal": ({KEY: "a", "metal": ""}, [KEY]),
}


def refusal(index, *terms, node="", policy=AUTO):
    with pytest.raises(Refusal) as raised:
        requirement(index, policy, placement(terms, node))
    return raised.value


@pytest.mark.parametrize(
    ("node", "kind", "give_back_at", "cause", "remedy"),
    [
        ("gone", NodeGone, 0, "node gone does not exist", "scheduler must choose"),
        ("new", NodeGone, 0, "Node new has no CSINode", f"plugin of {DRIVER}"),
        ("bare", DriverMissing, 1300, f"node bare does not list the driver {DRIVER}", "registrar"),
        ("keyless", NodeTrouble, None, "no topology keys on node keyless", "Topology=false"),
        ("unlabelled", NodeTrouble, None, f"Node unlabelled lacks the label {RACK},", "Restart the node plugin"),
        ("metal", NodeTrouble, 0, "Node metal does not match --topology-node-selector, which is '!metal'", "affinity"),
    ],
)
def test_a_selected_node_that_cannot_have_a_volume(node, kind, give_back_at, cause, remedy):
    index = index_of(NODES, created=1000)
    index.set_node("new", NodeFacts({}))
    found = refusal(index, node=node, policy=NO_METAL)
    assert (type(found), found.node, found.give_back_at) == (kind, node, give_back_at)
    assert cause in found.cause and remedy in found.remedy


def test_the_selector_says_nothing_of_a_node_that_is_not_known():
    assert check_selector(index_of({}), Policy(node_selector=parse_selector("pool")), "gone") is None


def test_only_the_ebs_driver_is_known_to_avoid_fargate():
    nodes = {"fargate": ({"eks.amazonaws.com/compute-type": "fargate"}, None)}
    assert refusal(index_of(nodes, 1000), node="fargate").give_back_at == 0
    assert refusal(index_of(nodes, 1000, "other"), node="fargate").give_back_at == 1300


@pytest.mark.parametrize("policy", [AUTO, OFF, Policy(strict=True)])
def test_a_selected_node_outside_the_class(policy):
    found = refusal(index_of(NODES), {KEY: "cb", RACK: "1"}, {KEY: "a", "pool": "x"}, node="a", policy=policy)
    assert found.cause == (
        f"Node a has no label {RACK}, no label pool, {KEY}=a, but class fast allows only "
        f"{KEY} in (b, c) and {RACK} in (1), or {KEY} in (a) and pool in (x)."
    )
    assert (found.node, found.give_back_at) == ("a", None) and "allowedTopologies" in found.remedy


def test_with_translation_off_a_class_must_name_the_drivers_keys():
    found = refusal(index_of(NODES), {ZONE: "a", KEY: "a"}, node="a", policy=OFF)
    assert found.cause == f"The allowedTopologies of class fast use {ZONE}, but the driver's keys on node a are {KEY}."
    assert found.node == "a" and "translation is off" in found.remedy


@pytest.mark.parametrize("node", ["", "a"])
def test_an_empty_term_is_called_that(node):
    assert "allows only an empty term" in refusal(index_of(NODES), {}, node=node).cause


def test_a_class_that_matches_no_node():
    found = refusal(index_of(NODES), *({"pool": value} for value in "vwxyz"), policy=NO_METAL)
    assert found.cause == (
        "Class fast allows only pool in (v), or pool in (w), or pool in (x), or pool in (y) and 1 more, and none of "
        f"the 3 nodes that --topology-node-selector admits with the driver {DRIVER} matches that."
    )
    assert (found.node, found.give_back_at) == ("", None) and "label a node" in found.remedy


@pytest.mark.parametrize(
    ("names", "policy", "counts", "remedy"),
    [
        (["bare"], AUTO, "of 1 nodes, 0 have the driver, 0 registered", "its registrar run."),
        (["bare", "metal"], NO_METAL, "of 1 nodes that --topology-node-selector admits, 0 have", "driver's nodes."),
        (["bare", "keyless"], AUTO, "of 2 nodes, 1 have the driver, 0 registered", "--immediate-topology=false."),
        (["keyless", "unlabelled"], AUTO, "of 2 nodes, 2 have the driver, 1 registered", "labels again."),
    ],
)
def test_a_cluster_that_offers_no_topology(names, policy, counts, remedy):
    found = refusal(index_of({name: NODES[name] for name in names}), policy=policy)
    assert counts in found.cause and found.remedy.endswith(remedy)
    assert found.remedy.startswith("Install the driver") == (", 0 have the driver" in found.cause)


def test_a_class_that_is_too_large():
    found = refusal(index_of({}), dict.fromkeys("abcde", "0123456789"))
    assert "class fast multiply out to 100,000 segments; the limit is 20,000" in found.cause and "split" in found.remedy
