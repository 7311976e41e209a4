"""What an objection tells the operator."""

import pytest

from provisioner.topology.policy import Policy
from provisioner.topology.proof import objection_to
from provisioner.topology.segments import ZONE
from tests.unit.topology.clusters import DRIVER, KEY, index_of, zonal

NOW = 1000
FARGATE = {"eks.amazonaws.com/compute-type": "fargate"}
KEEP_THE_KEY = f"To keep the driver's key without this warning, give --topology-key-map={KEY}={KEY}"


def objection(nodes, value="a", **flags):
    policy = Policy(**flags)
    return objection_to(index_of(nodes), policy, policy.rules(DRIVER)[KEY], value, NOW)


@pytest.mark.parametrize(("value_map", "ending"), [({}, "."), ({KEY: {"a": ("c",)}}, " in place of that value's map.")])
def test_nodes_that_agree_on_another_label_value_get_a_value_map(value_map, ending):
    found = objection({"odd": ({KEY: "a", ZONE: "b"}, [KEY])}, value_map=value_map)
    assert found.remedy.endswith(f"give --topology-value-map={KEY}:a=b{ending}")


@pytest.mark.parametrize(
    ("flags", "ending"),
    [
        ({}, "."),
        ({"key_map": {KEY: ZONE}}, " in place of that key's maps."),
        ({"value_map": {KEY: {"a": ("a",)}}}, " in place of that key's maps."),
    ],
)
def test_where_no_value_map_would_be_exact_the_remedy_keeps_the_key(flags, ending):
    nodes = zonal("a") | {"odd": ({KEY: "b", ZONE: "a"}, [KEY])}
    assert objection(nodes, **flags).remedy.endswith(KEEP_THE_KEY + ending)


def test_a_node_without_the_driver_is_named_for_its_own_zone_and_for_a_zone_without_nodes():
    nodes = zonal("a") | {"bare": ({ZONE: "a"}, None)}
    assert objection(nodes).remedy.startswith("Run the driver there")
    assert "for the value a, node bare has" in objection(nodes, "empty-zone").reason


def test_a_node_that_the_guard_shuts_out_stands_in_the_way_only_if_it_has_the_driver_and_its_key():
    labels = {KEY: "a", ZONE: "a", **FARGATE}
    assert "node odd runs the driver" in objection(zonal("a") | {"odd": (labels, [KEY])}).reason
    assert objection(zonal("a") | {"odd": (labels, None)}) is None
