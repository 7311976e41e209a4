import random

import pytest

from provisioner.errors import Refusal
from provisioner.topology.allowed import MAX_SEGMENTS
from provisioner.topology.index import NodeFacts, Registration
from provisioner.topology.policy import Policy
from provisioner.topology.requirement import requirement, spread
from provisioner.topology.segments import BETA_ZONE, ZONE
from tests.unit.topology.clusters import KEY, RACK, index_of, placement, random_node, random_nodes, shuffled, zonal

AUTO, OFF, STRICT = Policy(), Policy(translate=False), Policy(strict=True)


def preferred(nodes, *terms, node="", policy=AUTO):
    found = requirement(index_of(nodes), policy, placement(terms, node))
    return found and [dict(place) for place in found.preferred]


def outcome(index, policy, asked):
    try:
        return requirement(index, policy, asked)
    except Refusal as refusal:
        return str(refusal)


def random_placement(rng, nodes):
    values = {KEY: "abcz", ZONE: "abcz", BETA_ZONE: "abcz", RACK: "123", "pool": ["cpu", "gpu"]}
    keys = (rng.sample(sorted(values), rng.randint(1, 2)) for _ in range(rng.randrange(3)))
    terms = [{key: rng.sample(values[key], 2) for key in some} for some in keys]
    return placement(terms, rng.choice(["", *nodes]))


def test_preferred_begins_at_the_selected_node_and_wraps_around():
    assert preferred(zonal("c", "a", "b"), node="b") == [{KEY: "b"}, {KEY: "c"}, {KEY: "a"}]
    assert preferred(zonal("c", "a", "b"), node="b", policy=STRICT) == [{KEY: "b"}]


def test_without_immediate_topology_only_a_class_makes_a_requirement():
    policy = Policy(immediate=False)
    assert preferred(zonal("a"), policy=policy) is None
    assert preferred(zonal("a"), {KEY: "z"}, policy=policy) == [{KEY: "z"}]


def test_shorter_segments_come_first_and_none_comes_twice():
    found = requirement(index_of({}), OFF, placement([{KEY: "a", RACK: "21"}, {KEY: "ba"}, {KEY: "b"}]))
    assert [dict(place) for place in found.requisite] == [
        {KEY: "a"},
        {KEY: "b"},
        {KEY: "a", RACK: "1"},
        {KEY: "a", RACK: "2"},
    ]


def test_a_node_with_three_keys_is_asked_for_by_all_of_them():
    labels = {KEY: "a", ZONE: "a", "kubernetes.io/os": "linux"}
    nodes = {"a": (labels, list(labels))}
    assert preferred(nodes, {KEY: "az"}, node="a") == [labels, {KEY: "a"}, {KEY: "z"}]
    assert preferred(nodes, {BETA_ZONE: "az"}, node="a") == [labels, {ZONE: "a"}, {ZONE: "z"}]


def test_a_place_without_nodes_is_passed_on_only_in_the_drivers_keys():
    assert preferred({}, {ZONE: "z"}) == [{KEY: "z"}]
    assert preferred({}, {ZONE: "bz"}, policy=Policy(value_map={KEY: {"nova": ("a", "b")}})) == [{KEY: "nova"}]
    with pytest.raises(Refusal, match="none of the 1 nodes"):
        preferred(zonal("a"), {ZONE: "z", "pool": ["gpu"]})


def test_spreading_is_fnv_1_of_the_sets_name_plus_the_ordinal():
    foobar = 0x31F0B262  # A published test vector of 32-bit FNV-1.
    assert spread("foobar") == spread("data-foobar-0") == foobar
    assert spread("my-data-foobar-0") == foobar
    assert spread("data-foobar-7") == spread("logs-foobar-7") == foobar + 7
    assert spread(f"data-foobar-{2**32 - 1}") == foobar - 1
    assert spread(f"data-foobar-{2**32}") != spread(f"logs-foobar-{2**32}")


def test_the_limit_on_segments_is_exact_and_holds_before_any_is_built():
    values = [str(number) for number in range(200)]
    full = {KEY: values, RACK: values[:100]}
    assert len(preferred({}, full, policy=OFF)) == MAX_SEGMENTS == 20_000
    with pytest.raises(Refusal, match="20,001 segments"):
        preferred({}, full, {KEY: "a"}, policy=OFF)
    with pytest.raises(Refusal, match=f"{200**10:,} segments"):
        preferred({}, dict.fromkeys("abcdefghij", values))


@pytest.mark.parametrize("policy", [AUTO, OFF, STRICT])
def test_the_answer_does_not_depend_on_the_order_of_nodes_or_terms(policy):
    for seed in range(500):
        rng = random.Random(seed)
        nodes = random_nodes(rng)
        asked = random_placement(rng, nodes)
        first = outcome(index_of(nodes), policy, asked)
        assert outcome(index_of(shuffled(rng, nodes)), policy, asked) == first, seed
        if not isinstance(first, str):
            assert outcome(index_of(nodes), policy, asked._replace(allowed=asked.allowed[::-1])) == first, seed


def test_a_selected_node_comes_first_in_its_own_keys_unless_the_class_rules_it_out():
    served = 0
    for seed in range(2000):
        rng = random.Random(seed)
        nodes = random_nodes(rng)
        asked = random_placement(rng, nodes)._replace(node="n0")
        labels, keys = nodes["n0"]
        seen = labels | {BETA_ZONE: labels.get(ZONE)}
        terms = [term.match_label_expressions for term in asked.allowed]
        allowed = not terms or any(all(seen.get(one.key) in one.values for one in term) for term in terms)
        found = outcome(index_of(nodes), AUTO, asked)
        assert isinstance(found, str) != bool(allowed and keys and set(keys) <= labels.keys()), seed
        if not isinstance(found, str):
            served += 1
            assert dict(found.preferred[0]) == {key: labels[key] for key in keys}, seed
            named = {key for term in terms for one in term for key in (one.key, ZONE, KEY)} - {"pool", BETA_ZONE}
            assert {key for place in found.requisite for key, _ in place} <= {*keys, *named}, seed
    assert served > 500


def test_an_index_that_follows_events_answers_as_one_built_afresh():
    for seed in range(40):
        rng = random.Random(seed)
        nodes = random_nodes(rng)
        index, questions = index_of(nodes), [random_placement(rng, nodes) for _ in range(4)]
        for _ in range(30):
            name, (labels, keys) = f"n{rng.randrange(9)}", random_node(rng)
            if rng.random() < 0.3:
                nodes.pop(name, None)
                index.set_node(name, None)
                index.set_registration(name, None)
            else:
                nodes[name] = labels, keys
                index.set_registration(name, Registration(keys and tuple(sorted(keys))))
                index.set_node(name, NodeFacts(labels))
            for asked in questions:
                assert outcome(index, AUTO, asked) == outcome(index_of(nodes), AUTO, asked), seed
            naive = {}
            for name, (labels, keys) in nodes.items():
                naive.setdefault((keys and tuple(sorted(keys)), (labels.get(ZONE),)), set()).add(name)
            assert index.groups((ZONE,)) == naive, seed


def test_a_class_with_more_label_sets_than_the_index_keeps_still_follows_events():
    index = index_of({"a": ({KEY: "a", "pool-0": "x"}, [KEY]), "b": ({KEY: "b"}, [KEY])})
    asked = placement([{f"pool-{number}": "x"} for number in range(100)], "a")
    assert len(requirement(index, AUTO, asked).requisite) == 1
    index.set_node("b", NodeFacts({KEY: "b", "pool-0": "x"}))
    assert len(requirement(index, AUTO, asked).requisite) == 2


def test_a_node_that_joins_a_known_place_costs_no_new_answer():
    index = index_of(zonal("a", "b"))
    before = requirement(index, AUTO, placement(node="a")).requisite
    index.set_registration("a2", Registration((KEY,)))
    assert not index.set_node("a2", NodeFacts({KEY: "a", "unrelated": "x"}))
    assert requirement(index, AUTO, placement(node="a2")).requisite is before
