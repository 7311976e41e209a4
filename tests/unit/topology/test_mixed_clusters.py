"""Translation where some nodes cannot use the driver's volumes."""

import random
import shlex
from collections import Counter

import pytest
from msgspec.structs import replace

from provisioner.cli.parser import Parser
from provisioner.cli.topology_flags import add_topology_flags, policy_from
from provisioner.kube.api.selectors import all_hold, format_selector, parse_selector, volume_admits
from provisioner.topology.index import NodeFacts, Registration
from provisioner.topology.policy import Policy
from provisioner.topology.proof import objection_to
from provisioner.topology.requirement import NodeTrouble, Placement, requirement
from provisioner.topology.segments import ZONE, segment
from provisioner.topology.translation import as_reported, translate
from tests.unit.topology.clusters import DRIVER, KEY, RACK, index_of, random_nodes, zonal

NOW = 1000
COMPUTE = "eks.amazonaws.com/compute-type"
NOT_FARGATE = f"{COMPUTE} notin (fargate,auto,hybrid)"
SELECTORS = ["", "pool=cpu", "pool notin (gpu)", f"!{COMPUTE}", "row,pool in (cpu,gpu)"]


def fargate(zone):
    return {f"fargate-{zone}": ({ZONE: zone, COMPUTE: "fargate"}, None)}


def mixed_nodes(rng):
    """Also with Fargate nodes, and now and then a hybrid node on which the operator runs the driver after all."""
    nodes = random_nodes(rng)
    for zone in rng.sample("abcz", rng.randrange(3)):
        nodes |= fargate(zone)
    if rng.random() < 0.1:
        nodes["hybrid"] = ({KEY: "a", ZONE: "a", COMPUTE: "hybrid"}, [KEY])
    return nodes


def written(nodes, *zones, policy=None, created=0.0):
    result = translate(index_of(nodes, created), policy or Policy(), [segment({KEY: zone}) for zone in zones], NOW)
    return [format_selector(term.match_expressions) for term in result.required.node_selector_terms]


def admitted(required, nodes):
    return {name for name, (labels, _) in nodes.items() if volume_admits(required, labels)}


@pytest.mark.parametrize("selector", SELECTORS)
def test_a_pv_admits_every_usable_node_that_reaches_its_disk_and_no_node_that_does_not(selector):
    policy = Policy(node_selector=parse_selector(selector))
    seen = Counter()
    for seed in range(600):
        rng = random.Random(seed)
        nodes = mixed_nodes(rng)
        reply = [segment({KEY: zone}) for zone in rng.sample("abcz", rng.randint(1, 2))]
        required = translate(index_of(nodes), policy, reply, NOW).required
        selected = {name for name, (labels, _) in nodes.items() if all_hold(policy.node_selector, labels)}
        reaching = admitted(as_reported(reply).required, nodes) & selected
        assert {name for name in reaching if nodes[name][1]} <= admitted(required, nodes) <= reaching, seed
        seen.update(each.key for term in required.node_selector_terms for each in term.match_expressions)
    assert seen[ZONE] > 100 and seen[KEY] > 100 and seen[COMPUTE] > 100


def test_the_ebs_exclusion_is_in_every_translated_term_unless_a_key_map_vouches_for_the_label():
    assert written(zonal("a", "b"), "a", "b") == [f"{ZONE} in (a),{NOT_FARGATE}", f"{ZONE} in (b),{NOT_FARGATE}"]
    assert written(zonal("a") | fargate("a"), "a", policy=Policy(key_map={KEY: ZONE})) == [f"{ZONE} in (a)"]


def test_the_selector_follows_the_guard_and_is_not_repeated():
    assert written(zonal("a"), "a", "", policy=Policy(node_selector=parse_selector("!metal"))) == [
        f"{ZONE} in (a),{NOT_FARGATE},!metal",
        f"{KEY} in (),!metal",
    ]
    policy = Policy(node_selector=parse_selector(NOT_FARGATE))
    assert written(zonal("a"), "a", policy=policy) == [f"{ZONE} in (a),{NOT_FARGATE}"]


def test_an_exclusion_does_not_wait_for_the_grace_of_a_new_node():
    assert written(zonal("a") | fargate("a"), "a", created=NOW) == [f"{ZONE} in (a),{NOT_FARGATE}"]


def test_a_zone_without_nodes_gets_the_exclusion_too():
    assert written(zonal("a") | fargate("a"), "z") == [f"{ZONE} in (z),{NOT_FARGATE}"]


def test_the_key_stays_in_a_cluster_that_runs_the_driver_on_an_excluded_node():
    nodes = zonal("a") | fargate("a") | {"hybrid": ({KEY: "b", ZONE: "b", COMPUTE: "hybrid"}, [KEY])}
    assert written(nodes, "a") == [f"{KEY} in (a)"]


def test_the_selector_is_added_without_translation_and_without_topology():
    policy = Policy(translate=False, node_selector=parse_selector("!metal"))
    assert written(zonal("a"), "a", policy=policy) == [f"{KEY} in (a),!metal"]
    assert written(zonal("a"), policy=policy) == ["!metal"]


def test_a_value_map_is_believed_for_a_storage_zone_that_no_node_has():
    policy = Policy(value_map={KEY: {"nova": ("a", "b")}})
    assert written(zonal("a", "b", "c"), "nova", "c", policy=policy) == [
        f"{ZONE} in (a,b),{NOT_FARGATE}",
        f"{ZONE} in (c),{NOT_FARGATE}",
    ]


def with_flag(policy, flag):
    """The policy after the operator has put the flag in the place of any that it replaces."""
    parser = Parser("test")
    add_topology_flags(parser)
    given = policy_from(vars(parser.parse(shlex.split(flag))))
    value_map = {KEY: {**policy.value_map.get(KEY, {}), **given.value_map.get(KEY, {})}}
    return replace(
        policy,
        key_map={**policy.key_map, **given.key_map},
        value_map=value_map,
        node_selector=given.node_selector or policy.node_selector,
    )


def test_the_flag_of_every_objection_settles_it():
    policies = [
        Policy(),
        Policy(key_map={KEY: ZONE}),
        Policy(value_map={KEY: {"a": ("a", "b")}}),
        Policy(node_selector=parse_selector("row")),
    ]
    flags = Counter()
    for seed in range(600):
        rng = random.Random(seed)
        index, policy, value = index_of(mixed_nodes(rng)), rng.choice(policies), rng.choice("abcz")
        verdict = objection_to(index, policy, policy.rules(DRIVER)[KEY], value, NOW)
        if verdict:
            assert verdict.flag in verdict.remedy
            assert not translate(index, with_flag(policy, verdict.flag), [segment({KEY: value})], NOW).objections, seed
            flags[verdict.flag.partition("=")[0]] += 1
    assert len(flags) == 2, flags


def test_an_ordinary_node_without_the_ebs_driver_keeps_the_key_in_its_zone_until_the_selector_shuts_it_out():
    nodes = zonal("a", "b") | {"bare": ({ZONE: "a", "metal": ""}, None)}
    assert written(nodes, "a", "b") == [f"{KEY} in (a)", f"{ZONE} in (b),{NOT_FARGATE}"]
    policy = Policy(node_selector=parse_selector("!metal"))
    assert written(nodes, "a", policy=policy) == [f"{ZONE} in (a),{NOT_FARGATE},!metal"]


def test_a_new_volume_is_not_asked_for_where_the_selector_admits_no_node():
    nodes = zonal("a") | {"edge": ({KEY: "b", ZONE: "b", RACK: "edge"}, [KEY])}
    policy = Policy(node_selector=parse_selector(f"!{RACK}"))
    assert requirement(index_of(nodes), policy, Placement("data", "fast")).requisite == (((KEY, "a"),),)


@pytest.mark.parametrize(
    ("labels", "keys", "give_back_at"),
    [
        pytest.param({}, None, NOW + 300, id="the driver may yet start"),
        pytest.param({COMPUTE: "fargate"}, None, 0, id="the driver never runs there"),
        pytest.param({KEY: "a", "metal": ""}, (KEY,), 0, id="the selector shuts it out"),
        pytest.param({}, (KEY,), None, id="the driver runs, but its label is missing"),
    ],
)
def test_a_claim_goes_back_to_the_scheduler_once_its_node_will_not_get_the_driver(labels, keys, give_back_at):
    index = index_of(zonal("a"))
    index.set_node("chosen", NodeFacts(labels, created=NOW))
    index.set_registration("chosen", Registration(keys))
    with pytest.raises(NodeTrouble) as raised:
        requirement(index, Policy(node_selector=parse_selector("!metal")), Placement("data", "fast", node="chosen"))
    assert raised.value.give_back_at == give_back_at
    assert raised.value.cause and raised.value.remedy
