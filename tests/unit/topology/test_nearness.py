"""Which segments are near a source, by their nodes or, where they have none, by the labels that they imply."""

import pytest

from provisioner.kube.api.types import Expression, NodeSelector, SelectorTerm
from provisioner.topology.nearness import segments_near
from provisioner.topology.policy import Policy
from provisioner.topology.segments import ZONE
from tests.unit.topology.clusters import KEY, RACK, index_of, zonal

IN_A = Expression(ZONE, ("a",))


def near(nodes, *expressions, **policy):
    segments = tuple(((KEY, zone),) for zone in "ab")
    source = NodeSelector((SelectorTerm(expressions),))
    return "".join(zone for ((_, zone),) in segments_near(index_of(nodes), Policy(**policy), segments, source))


def test_a_segment_with_nodes_is_judged_by_them_alone():
    assert near(zonal("a", "b"), IN_A) == "a"
    assert near({"1": ({KEY: "a", ZONE: "b"}, [KEY]), "2": ({KEY: "b", ZONE: "a"}, [KEY])}, IN_A) == "b"
    assert near({"1": ({KEY: "b", RACK: "1"}, [KEY]), "2": ({RACK: "1"}, None)}, Expression(RACK, ("1",))) == "b"


@pytest.mark.parametrize(
    ("expressions", "policy", "zones"),
    [
        ([IN_A], {}, "a"),
        ([IN_A, Expression(RACK, ("1",))], {}, "a"),
        ([Expression(KEY, ("b",))], {"translate": False}, "b"),
        ([IN_A], {"translate": False}, ""),
        ([IN_A], {"value_map": {KEY: {"a": ("x",), "b": ("y", "a")}}}, "b"),
        ([Expression(RACK, ("1",))], {}, ""),
        ([Expression(ZONE, ("a",), "NotIn")], {}, ""),
    ],
)
def test_a_segment_without_nodes_is_near_only_if_the_source_names_it(expressions, policy, zones):
    assert near({}, *expressions, **policy) == zones
