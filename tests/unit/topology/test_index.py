"""An index that has followed changes must answer as one that has just been built."""

import random

import msgspec

from provisioner.devcluster import objects
from provisioner.kube.api.types import CSINode, Node
from provisioner.topology.index import NodeFacts, NodeIndex, Registration, node_facts, registration
from provisioner.topology.segments import ZONE
from tests.unit.topology.clusters import DRIVER, KEY, RACK, index_of, random_node, zonal


def test_groups_and_remembered_answers_follow_every_change():
    rng, index, labels = random.Random(1), NodeIndex(DRIVER), (ZONE,)
    for _ in range(300):
        before = set(index.groups(labels))
        name, (own_labels, keys) = rng.choice("abcde"), random_node(rng)
        if rng.random() < 0.5:
            reshaped = index.set_node(name, rng.choice([None, NodeFacts(own_labels), NodeFacts(own_labels)]))
        else:
            reshaped = index.set_registration(name, rng.choice([None, Registration(keys and tuple(keys))]))
        fresh = NodeIndex(DRIVER)
        fresh.nodes, fresh.registrations = index.nodes, index.registrations
        assert index.groups(labels) == fresh.groups(labels) and None not in index.nodes.values()
        assert reshaped == (before != set(fresh.groups(labels)))
        assert index.remember("groups", lambda: set(index.groups(labels))) == set(fresh.groups(labels))
        assert index.remember_briefly("nodes", lambda: dict(index.nodes)) == index.nodes


def test_an_answer_is_worked_out_once_and_only_so_many_are_kept():
    index = index_of(zonal("a"))
    for remember in (index.remember, index.remember_briefly):
        assert [remember("question", lambda answer=answer: answer) for answer in (1, 2)] == [1, 1]
    for number in range(1000):
        index.remember(number, lambda: "any")
    assert index.remember("question", lambda: 3) == 3


def test_no_answer_outlives_the_grouping_that_it_rests_on():
    def zones():
        return {signature.values for signature in index.groups((ZONE,))}

    def push_out_the_groupings():
        for number in range(100):
            index.groups((f"label-{number}",))

    def zones_among_many_groupings():
        found = zones()
        push_out_the_groupings()
        return found

    for answer, afterwards in ((zones, push_out_the_groupings), (zones_among_many_groupings, list)):
        index = index_of(zonal("a", "b"))
        index.remember("zones", answer)
        afterwards()
        assert not index.set_node("b", None)
        assert index.remember("zones", answer) == {("a",)}


def test_nodes_are_ordered_by_age_and_key_sets_by_use_and_then_by_length():
    keys = {"a": [KEY], "b": [ZONE], "c": [ZONE], "d": [KEY, RACK], "e": None, "f": ()}
    index = index_of({name: ({}, registered) for name, registered in keys.items()})
    assert index.key_sets() == [(ZONE,), (RACK, KEY), (KEY,)]
    index.set_node("b", NodeFacts({}, created=5))
    [group] = [group for group in index.label_groups([]) if "b" in group.names]
    assert index.oldest_first(group) == ["c", "b"]


def test_a_node_is_read_with_its_age_and_only_our_drivers_keys():
    node = objects.named("Node", "a", metadata={"creationTimestamp": "1970-01-01T00:01:00Z", "labels": {ZONE: "a"}})
    assert node_facts(msgspec.convert(node, Node)) == NodeFacts({ZONE: "a"}, 60)

    assert node_facts(msgspec.convert(objects.named("Node", "a"), Node)).created == 0

    def keys(*drivers):
        csi_node = objects.named("CSINode", "a", spec={"drivers": list(drivers) or None})
        return registration(msgspec.convert(csi_node, CSINode), DRIVER).keys

    other = {"name": "other", "topologyKeys": [RACK]}
    assert keys() is keys(other) is None
    assert keys(other, {"name": DRIVER, "topologyKeys": None}) == ()
    assert keys(other, {"name": DRIVER, "topologyKeys": [ZONE, KEY]}) == (KEY, ZONE)
