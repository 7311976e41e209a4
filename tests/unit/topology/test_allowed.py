"""What a class's terms and the cluster's nodes make of `requisite`, and with what `preferred` starts."""

import pytest

from provisioner.errors import Refusal
from provisioner.kube.api.selectors import parse_selector
from provisioner.kube.api.types import Expression, NodeSelector, SelectorTerm, TopologyTerm
from provisioner.topology.index import NodeFacts, Registration
from provisioner.topology.policy import Policy
from provisioner.topology.requirement import Placement, requirement
from provisioner.topology.segments import BETA_REGION, BETA_ZONE, HOSTNAME, REGION, ZONE
from tests.unit.topology.clusters import DRIVER, KEY, RACK, index_of, placement, zonal

AUTO, OFF = Policy(), Policy(translate=False)
OTHER = "disk.example.com"
ZONE_ID = "topology.k8s.aws/zone-id"
OUTPOST = {f"topology.ebs.csi.aws.com/{key}": "x" for key in ("partition", "region", "account-id", "outpost-id")}


def registering(*segments, **labels):
    """A node for each segment, which registers that segment's keys."""
    return {f"n{number}": (place | labels, list(place)) for number, place in enumerate(segments)}


def ask(nodes, *terms, node="", policy=AUTO, driver=OTHER, source=None):
    """`requisite`, and the segments with which `preferred` starts for the members of a StatefulSet."""
    index = index_of(nodes, driver=driver)
    claims = (placement(terms, node, f"data-web-{number}")._replace(source=source) for number in range(12))
    answers = [requirement(index, policy, claim) for claim in claims]
    starts = sorted({answer.preferred[0] for answer in answers}, key=lambda place: (len(place), place))
    return [dict(place) for place in answers[0].requisite], [dict(place) for place in starts]


def pv_in(selector):
    return NodeSelector((SelectorTerm(parse_selector(selector)),))


A1, A2, B1 = {KEY: "a", RACK: "1"}, {KEY: "a", RACK: "2"}, {KEY: "b", RACK: "1"}
RACKS = registering(A1, A2, B1)


def test_a_term_with_some_of_the_keys_goes_as_written_beside_its_nodes_but_never_first():
    assert ask(RACKS, {KEY: "az"}) == ([{KEY: "a"}, {KEY: "z"}, A1, A2], [A1, A2])
    assert ask(RACKS, {KEY: "az"}, node="n1") == ([{KEY: "a"}, {KEY: "z"}, A1, A2], [A2])


def test_the_same_holds_in_per_node_mode():
    assert ask(registering(A1), {KEY: "a"}, node="n0", policy=Policy(per_node=True)) == ([{KEY: "a"}, A1], [A1])


def test_a_term_goes_first_if_no_node_offers_more():
    assert ask(RACKS, {KEY: "yz"}) == ([{KEY: "y"}, {KEY: "z"}], [{KEY: "y"}, {KEY: "z"}])


def test_a_full_segment_without_nodes_takes_its_turn():
    z1 = {KEY: "z", RACK: "1"}
    assert ask(RACKS, {KEY: "az", RACK: "1"}) == ([A1, z1], [A1, z1])


def test_under_a_preset_a_zone_without_nodes_takes_its_turn_whatever_else_nodes_register():
    assert ask(RACKS, {KEY: "bz"}, driver=DRIVER) == ([{KEY: "b"}, {KEY: "z"}, B1], [{KEY: "z"}, B1])


def test_with_translation_off_a_term_is_only_itself():
    zones = [{KEY: "a"}, {KEY: "b"}]
    assert ask(RACKS, {KEY: "ab"}, policy=OFF) == (zones, zones)
    assert ask(RACKS, {KEY: "ab"}, node="n2", policy=OFF) == (zones, [{KEY: "b"}])
    assert ask(RACKS, {"pool": "x"}, policy=OFF)[0] == [{"pool": "x"}]


def test_before_any_node_has_registered_a_driver_without_a_map_gets_every_term():
    assert ask({}, {"pool": "x"})[0] == [{"pool": "x"}]
    with pytest.raises(Refusal):
        ask({}, {"pool": "x"}, driver=DRIVER)


def test_a_term_with_another_label_stands_only_for_its_nodes():
    nodes = RACKS | {"gpu": ({KEY: "c", RACK: "1", "pool": "x"}, [KEY, RACK])}
    c1 = {KEY: "c", RACK: "1"}
    assert ask(nodes, {KEY: "acz", "pool": "x"}) == ([c1], [c1])
    assert ask(nodes, {"pool": "y"}, {"pool": "x"}, {KEY: "b"}) == ([{KEY: "b"}, B1, c1], [B1, c1])


def test_a_mapped_label_is_passed_on_in_the_drivers_key():
    nodes = registering(A1, **{ZONE: "a"})
    for label in (ZONE, BETA_ZONE):
        assert ask(nodes, {label: "az"}, policy=Policy(key_map={KEY: ZONE}))[0] == [{KEY: "a"}, {KEY: "z"}, A1]
    assert ask(nodes, {ZONE: "z"}, policy=Policy(key_map={KEY: BETA_ZONE}))[0] == [{KEY: "z"}]


def test_a_map_gives_way_to_the_nodes_that_contradict_it():
    flat = {"flat": ({KEY: "", ZONE: "0", RACK: "1"}, [KEY, RACK])}
    assert ask(flat, {ZONE: "0", RACK: "1"}, driver=DRIVER)[0] == [{KEY: "", RACK: "1"}]
    without_driver = zonal("a") | {"fargate": ({ZONE: "z"}, None)}
    assert ask(without_driver, {ZONE: "z"}, driver=DRIVER)[0] == [{KEY: "z"}]


def test_a_map_is_not_used_for_a_key_that_nodes_no_longer_register():
    nodes = registering({RACK: "1"})
    assert ask(nodes, {KEY: "z"}, driver=DRIVER)[0] == [{KEY: "z"}]
    with pytest.raises(Refusal):
        ask(nodes, {ZONE: "z"}, driver=DRIVER)


def test_a_label_that_the_driver_registers_means_itself_and_two_labels_for_one_key_must_agree():
    assert ask(registering({KEY: "a", ZONE: "a"}), {ZONE: "z"}, driver=DRIVER)[0] == [{ZONE: "z"}]
    assert ask(zonal("a"), {ZONE: "xy", KEY: "yz"}, driver=DRIVER)[0] == [{KEY: "y"}]


def test_a_beta_key_that_a_node_has_only_as_the_standard_label_is_still_passed_on():
    nodes = registering({BETA_REGION: "r"}) | {"new": ({REGION: "s", RACK: "1"}, [RACK])}
    assert ask(nodes, {BETA_REGION: "s"})[0] == [{RACK: "1"}, {BETA_REGION: "s"}]


def test_expressions_on_one_key_must_all_hold_and_an_empty_term_allows_nothing():
    twice = TopologyTerm((Expression(KEY, ("a", "b")), Expression(KEY, ("b", "c"))))
    found = requirement(index_of(zonal("a", "b", "c")), AUTO, Placement("data", "fast", (TopologyTerm(()), twice)))
    assert found.requisite == (((KEY, "b"),),)


@pytest.mark.parametrize("policy", [AUTO, OFF])
def test_an_immediate_request_covers_every_set_of_keys(policy):
    segments = [{KEY: "c"}, A1, B1]
    assert ask(registering(*segments), policy=policy) == (segments, segments)


def test_a_selected_node_decides_the_keys_unless_a_term_names_more():
    nodes = registering({KEY: "c"}, A1, B1)
    assert ask(nodes, node="n0")[0] == [{KEY: "a"}, {KEY: "b"}, {KEY: "c"}]
    assert ask(nodes, node="n1")[0] == [A1, B1]
    assert ask(nodes, {KEY: "c"}, {RACK: "1"}, node="n0")[0] == [{RACK: "1"}, {KEY: "c"}, A1, B1]


@pytest.mark.parametrize("node", ["", "a"])
def test_a_node_that_has_the_label_but_not_the_driver_counts_only_with_translation_off(node):
    nodes = zonal("a") | {"left": ({KEY: "b"}, None), "bare": ({}, None)}
    assert ask(nodes, node=node)[0] == [{KEY: "a"}]
    assert ask(nodes, node=node, policy=OFF)[0] == [{KEY: "a"}, {KEY: "b"}]


def test_a_zone_of_the_class_whose_nodes_cannot_use_the_driver_is_allowed_but_not_preferred():
    nodes = zonal("a") | {"left": ({KEY: "b"}, None), "edge": ({KEY: "c", "edge": ""}, [KEY])}
    policy = Policy(node_selector=parse_selector("!edge"))
    assert ask(nodes, {KEY: "abc"}, policy=policy) == ([{KEY: "a"}, {KEY: "b"}, {KEY: "c"}], [{KEY: "a"}])


def test_an_outpost_is_asked_for_by_the_classes_and_nodes_that_mean_it_and_by_no_other():
    region, outpost = {KEY: "a", ZONE: "a"}, {KEY: "a", ZONE: "a", **OUTPOST}
    term = {KEY: "a", **OUTPOST}
    nodes = registering(region, outpost)
    assert ask(nodes, term, driver=DRIVER) == ([term, outpost], [outpost])
    assert ask(registering(region), term, driver=DRIVER)[0] == [term]
    assert ask(registering(region), term, {KEY: "a"}, node="n0", driver=DRIVER)[0] == [{KEY: "a"}, region, term]
    assert ask(nodes, {KEY: "a"}, node="n1", driver=DRIVER)[1] == [outpost]
    assert ask(nodes, {KEY: "a"}, driver=DRIVER)[0] == [{KEY: "a"}, region]
    assert ask(nodes, {KEY: "a"}, node="n0", driver=DRIVER)[0] == [{KEY: "a"}, region]
    assert ask(nodes, {KEY: "a"})[0] == [{KEY: "a"}, region, outpost]


def test_without_terms_an_outpost_is_offered_to_ebs_only_for_its_own_node_or_if_there_is_nothing_else():
    region, outpost = {KEY: "a"}, {KEY: "b", **OUTPOST}
    nodes = registering(region, outpost)
    assert ask(nodes, driver=DRIVER)[0] == [region]
    assert ask(nodes, node="n1", driver=DRIVER)[0] == ask(registering(outpost), driver=DRIVER)[0] == [outpost]
    assert ask(nodes, driver=DRIVER, policy=OFF)[0] == ask(nodes)[0] == [region, outpost]


def test_ebs_is_never_given_both_the_id_and_the_name_of_a_zone():
    nodes = registering({KEY: "a"}, **{ZONE_ID: "1"})
    by_id = [{ZONE_ID: "1"}, {ZONE_ID: "2"}]
    assert ask(nodes, {ZONE_ID: "12"}, driver=DRIVER) == (by_id, by_id)
    assert ask(nodes, {ZONE_ID: "12"}, node="n0", driver=DRIVER)[0] == [{KEY: "a"}]
    assert ask(nodes, {ZONE_ID: "12"})[0] == [{KEY: "a"}]


def test_a_node_that_registers_the_zones_id_comes_first_like_any_other():
    place = {KEY: "a", ZONE_ID: "1"}
    assert ask(registering(place), {ZONE_ID: "1"}, node="n0", driver=DRIVER) == ([{ZONE_ID: "1"}, place], [place])
    assert ask(registering(place), {ZONE_ID: "1"}) == ([{ZONE_ID: "1"}, place], [place])


def test_a_copy_starts_with_a_full_segment_beside_its_source_or_else_with_any_that_is_there():
    assert ask(RACKS, {KEY: "ab"}, source=pv_in(f"{KEY}=b")) == ([{KEY: "a"}, {KEY: "b"}, A1, B1, A2], [B1])
    assert ask(RACKS, {KEY: "az"}, source=pv_in(f"{KEY}=z"))[1] == [{KEY: "z"}]


@pytest.mark.parametrize(("policy", "source"), [(OFF, f"{KEY}=b"), (AUTO, f"{KEY}=z"), (AUTO, f"{KEY} in (a,b)")])
def test_a_source_that_decides_nothing_changes_nothing(policy, source):
    assert ask(RACKS, policy=policy, source=pv_in(source)) == ask(RACKS)
    index, claim = index_of(RACKS), placement(claim="data-web-1")
    assert requirement(index, policy, claim._replace(source=pv_in(source))) == requirement(index, policy, claim)


def test_the_guard_of_a_source_does_not_make_every_empty_zone_near():
    assert ask(zonal("a"), {KEY: "az"}, source=pv_in(f"{ZONE}=a,{KEY}"))[1] == [{KEY: "a"}]


@pytest.mark.parametrize("zones", ["bd", "ace"])
def test_a_copy_of_a_regional_disk_is_offered_all_its_zones_first(zones):
    index, source = index_of(zonal(*"abcde")), pv_in(f"{ZONE} in ({','.join(zones)})")
    orders = set()
    for number in range(6):
        found = requirement(index, AUTO, placement(claim=f"data-web-{number}")._replace(source=source))
        order = "".join(value for [(_, value)] in found.preferred)
        assert (sorted(order[: len(zones)]), sorted(order)) == (list(zones), list("abcde"))
        orders.add(order[0])
    assert orders == set(zones)


def test_claims_share_one_list_of_segments_and_a_new_node_copies_no_segment():
    hosts = [{KEY: "a" if number < 4 else "b", HOSTNAME: f"n{number}"} for number in range(10)]
    index = index_of(registering(*hosts))
    for source in (None, pv_in(f"{KEY}=a")):
        answers = [requirement(index, AUTO, placement(claim=f"d-web-{n}")._replace(source=source)) for n in range(10)]
        assert len({id(answer.requisite) for answer in answers}) == 1
    assert {answer.preferred[0] for answer in answers} == {tuple(sorted(host.items())) for host in hosts[:4]}

    before = requirement(index, AUTO, placement(node="n0")).requisite
    index.set_node("new", NodeFacts({KEY: "a", HOSTNAME: "new"}))
    index.set_registration("new", Registration((HOSTNAME, KEY)))
    after = requirement(index, AUTO, placement(node="n0")).requisite
    assert set(map(id, before)) < set(map(id, after))


def test_a_beta_label_matches_a_node_that_has_only_the_beta_label():
    assert ask(registering(A1, **{BETA_ZONE: "x"}), {BETA_ZONE: "x"})[0] == [A1]


def test_copies_of_different_sources_and_classes_do_not_get_each_others_answers():
    index = index_of(zonal(*"abcd"))
    for terms, zones, wanted in [
        ([], "a", "a"),
        ([], "b", "b"),
        ([], "ab", "ab"),
        ([], "ac", "ac"),
        ([{KEY: "cd"}], "ac", "c"),
    ]:
        claim = placement(terms)._replace(source=pv_in(f"{ZONE} in ({','.join(zones)})"))
        first = requirement(index, AUTO, claim).preferred[: len(wanted)]
        assert sorted(value for [(_, value)] in first) == list(wanted)
