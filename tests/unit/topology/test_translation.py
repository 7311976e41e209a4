import random

import pytest

from provisioner.kube.api.selectors import parse_selector
from provisioner.topology.affinity import flaw, from_segments, place_labels
from provisioner.topology.index import NodeFacts
from provisioner.topology.policy import Policy
from provisioner.topology.segments import REGION, ZONE, segment
from provisioner.topology.translation import as_reported, translate
from tests.unit.topology.clusters import KEY, RACK, index_of, random_nodes, shuffled, zonal

NOW = 1000
EXPLICIT = Policy(key_map={KEY: ZONE})
NOVA = Policy(value_map={KEY: {"nova": ("a", "b")}})
POLICIES = [
    Policy(),
    Policy(key_map={KEY: ZONE, RACK: "row"}),
    Policy(key_map={KEY: ZONE, RACK: ZONE}),
    Policy(key_map={KEY: RACK, RACK: "row"}),
    Policy(key_map={KEY: ZONE, ZONE: KEY}),
    Policy(value_map={KEY: {"a": ("a", "b"), "z": ("c",)}}),
]


def written(nodes, *segments, policy=POLICIES[0]):
    result = translate(index_of(nodes), policy, map(segment, segments), NOW)
    return [{key: "|".join(values) for key, values in term} for term in result.affinity], " ".join(result.objections)


def random_reply(rng):
    values = {KEY: ["a", "b", "c", "z", ""], RACK: "12", ZONE: "abc"}
    keys = rng.choice([[KEY], [KEY], [KEY, RACK], [KEY, ZONE], [KEY, RACK, ZONE]])
    return [segment({key: rng.choice(values[key]) for key in keys}) for _ in range(rng.randint(1, 3))]


def admitted(terms, nodes):
    return {name for name, (labels, _) in nodes.items() if any(all(labels.get(k) in v for k, v in t) for t in terms)}


@pytest.mark.parametrize("policy", POLICIES)
def test_a_translated_affinity_admits_exactly_the_same_nodes_of_the_driver(policy):
    changed = 0
    for seed in range(1000):
        rng = random.Random(seed)
        nodes, reply = random_nodes(rng), random_reply(rng)
        result = translate(index_of(nodes), policy, reply, NOW)
        own = {name: node for name, node in nodes.items() if node[1] is not None}
        vouched_for = policy.value_map.get(KEY, {}).keys() - {labels.get(KEY) for labels, _ in own.values()}
        if not any(dict(place)[KEY] in vouched_for for place in reply):
            assert admitted(result.affinity, own) == admitted(from_segments(reply), own), seed
        assert translate(index_of(shuffled(rng, nodes)), policy, reply, NOW) == result, seed
        changed += result.changed
    assert 100 < changed < 950


def test_a_preset_never_lets_in_a_settled_node_without_the_driver():
    for seed in range(1000):
        rng = random.Random(seed)
        nodes, reply = random_nodes(rng), random_reply(rng)
        result = translate(index_of(nodes), Policy(), reply, NOW)
        assert admitted(result.affinity, nodes) <= admitted(from_segments(reply), nodes), seed


def test_a_node_without_the_driver_stops_a_preset_only_once_its_grace_is_over():
    index = index_of(zonal("a"))
    index.set_node("starting", NodeFacts({ZONE: "a"}, created=NOW))
    reply = [segment({KEY: "a"})]

    assert translate(index, Policy(), reply, NOW + 299).changed
    assert "node starting" in translate(index, Policy(), reply, NOW + 300).objections[0]
    assert translate(index, EXPLICIT, reply, NOW + 300).changed
    index.set_node("older", NodeFacts({ZONE: "a"}, created=0))
    assert "node older" in translate(index, Policy(), reply, NOW).objections[0]


def test_each_value_is_decided_alone():
    nodes = zonal("a", "b") | {"odd": ({KEY: "b", ZONE: "x"}, [KEY])}
    terms, objections = written(nodes, {KEY: "a"}, {KEY: "b"})
    assert terms == [{ZONE: "a"}, {KEY: "b"}]
    assert f"node odd has {KEY}=b but {ZONE}=x" in objections


@pytest.mark.parametrize(
    ("nodes", "policy", "key"),
    [
        pytest.param(zonal("a"), Policy(), ZONE, id="all other values agree"),
        pytest.param(zonal("a") | {"flat": ({KEY: "", ZONE: "0"}, [KEY])}, Policy(), ZONE, id="but for the empty one"),
        pytest.param(zonal("a") | {"odd": ({KEY: "b"}, [KEY])}, Policy(), KEY, id="another value disagrees"),
        pytest.param(zonal("a") | {"bare": ({ZONE: "z"}, None)}, Policy(), KEY, id="a node without the driver has it"),
        pytest.param({}, Policy(), KEY, id="no other value"),
        pytest.param({}, EXPLICIT, ZONE, id="an explicit map"),
        pytest.param({"odd": ({KEY: "b", ZONE: "z"}, [KEY])}, EXPLICIT, KEY, id="an explicit map that a node belies"),
        pytest.param(zonal("c"), NOVA, KEY, id="unlisted in a value map"),
    ],
)
def test_a_value_that_no_node_has_needs_other_evidence(nodes, policy, key):
    terms, objections = written(nodes, {KEY: "z"}, policy=policy)
    assert (terms, bool(objections)) == ([{key: "z"}], key == KEY)


def test_an_empty_value_is_never_translated():
    assert written(zonal(""), {KEY: ""}, policy=EXPLICIT) == ([{KEY: ""}], "")


def test_a_key_merges_with_its_label_only_if_they_agree():
    assert written(zonal("a", "b"), {KEY: "a", ZONE: "a"})[0] == [{ZONE: "a"}]
    assert written(zonal("a", "b"), {KEY: "a", ZONE: "b"})[0] == [{KEY: "a", ZONE: "b"}]


def test_segments_stay_alternatives():
    terms, _ = written(zonal("a", "b"), {KEY: "a", RACK: "1"}, {KEY: "b", RACK: "2"})
    assert terms == [{ZONE: "a", RACK: "1"}, {ZONE: "b", RACK: "2"}]


def test_a_value_map_must_cover_every_node_of_the_storage_zone():
    nodes = {zone: ({KEY: "nova", ZONE: zone}, [KEY]) for zone in "ab"}
    assert written(nodes, {KEY: "nova"}, policy=NOVA)[0] == [{ZONE: "a|b"}]
    assert written(nodes | {"c": ({KEY: "nova", ZONE: "c"}, [KEY])}, {KEY: "nova"}, policy=NOVA)[0] == [{KEY: "nova"}]


@pytest.mark.parametrize("policy", [Policy(translate=False), Policy(key_map={KEY: KEY})])
def test_a_preset_can_be_switched_off(policy):
    assert written(zonal("a"), {KEY: "a"}, policy=policy) == ([{KEY: "a"}], "")


@pytest.mark.parametrize(
    ("segments", "labels"),
    [
        ([{ZONE: "b", REGION: "r"}, {ZONE: "a", REGION: "r"}], {ZONE: "a__b", REGION: "r"}),
        ([{ZONE: "a", REGION: "r"}, {KEY: "b", REGION: "r"}], {REGION: "r"}),
        ([{ZONE: "a" * 31}, {ZONE: "b" * 30}], {ZONE: "a" * 31 + "__" + "b" * 30}),
        ([{ZONE: "a" * 31}, {ZONE: "b" * 31}], {}),
        ([{ZONE: ""}], {}),
        ([], {}),
    ],
)
def test_a_pv_gets_a_label_only_if_every_term_names_it_and_it_fits(segments, labels):
    assert place_labels(from_segments(map(segment, segments))) == labels


def test_segments_that_are_no_labels_are_found():
    assert flaw([segment({KEY: "", RACK: "r_1.a"})]) is None
    assert "'a/b/c'" in flaw([segment({"a/b/c": "x"})])
    assert "'line\\n'" in flaw([segment({KEY: "line\n"})])


def test_an_affinity_has_changed_only_if_it_says_something_else_than_the_driver_did():
    index, selector = index_of(zonal("a")), parse_selector("!metal")
    reply = [segment({RACK: "1"}), segment({RACK: "1"})]
    assert translate(index, Policy(), reply, NOW) == as_reported(reply)
    assert (as_reported(reply).changed, len(as_reported(reply).required.node_selector_terms)) == (False, 1)
    assert translate(index, Policy(), [], NOW) == ((), None, False, ())
    selected = translate(index, Policy(node_selector=selector), reply, NOW)
    assert (selected.changed, selected.affinity) == (True, from_segments(reply))
    assert not translate(index, Policy(), [segment({KEY: "a", ZONE: "b"})], NOW).changed


def test_a_reply_that_is_too_large_to_record_keeps_its_keys():
    reply = [segment({KEY: "a", RACK: f"{number:063}"}) for number in range(2000)]
    result = translate(index_of(zonal("a")), Policy(), reply, NOW)
    assert result[:3] == as_reported(reply)[:3]
    [objection] = result.objections
    assert "too many segments" in objection and objection.endswith(f"give --topology-key-map={KEY}={KEY}.")
    with_selector = translate(index_of(zonal("a")), Policy(node_selector=parse_selector("!metal")), reply, NOW)
    assert (with_selector.affinity, with_selector.changed) == (result.affinity, True)


def test_segments_that_become_equal_give_one_term():
    result = translate(index_of(zonal("a")), EXPLICIT, [segment({KEY: "a"}), segment({ZONE: "a"})], NOW)
    assert (len(result.affinity), len(result.required.node_selector_terms)) == (1, 1)


def test_a_value_map_is_cut_down_to_the_zone_that_the_segment_names():
    assert written(zonal("a", "b"), {KEY: "nova", ZONE: "b"}, policy=NOVA)[0] == [{ZONE: "b"}]


def test_maps_that_chain_onto_each_other_lose_nothing_of_a_segment():
    chained = Policy(key_map={RACK: KEY, KEY: ZONE})
    assert written({}, {RACK: "1", KEY: "a"}, policy=chained)[0] == [{KEY: "1", ZONE: "a"}]
    assert written({}, {RACK: "a", KEY: "a", ZONE: "b"}, policy=chained)[0] == [{KEY: "a", ZONE: "b"}]
    contradictory = {RACK: "1", KEY: "a", ZONE: "b"}
    assert written({}, contradictory, policy=chained)[0] == [contradictory]
