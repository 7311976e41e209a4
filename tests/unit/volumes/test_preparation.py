import asyncio

import msgspec
import pytest

from provisioner.devcluster import objects
from provisioner.devcluster.objects import DRIVER, SELECTED_NODE
from provisioner.errors import Refusal
from provisioner.kube.api.selectors import parse_selector
from provisioner.kube.api.types import StorageClass
from provisioner.topology.index import NodeFacts, NodeIndex, Registration
from provisioner.topology.policy import Policy
from provisioner.topology.segments import ZONE
from provisioner.volumes.lookups import NotKnown, at_once
from provisioner.volumes.preparation import may_take_claim, prepare_call
from tests.unit.volumes.samples import CLONE, RESTORE, Answers, claim, options, source_in

KEY = "topology.example.com/place"
MAPPED = Policy(key_map={KEY: ZONE})
PER_NODE = Policy(per_node=True)


def index_of(places, *keys):
    index = NodeIndex(DRIVER)
    for place in places:
        index.set_node(place, NodeFacts(dict.fromkeys((KEY, *keys), place)))
        index.set_registration(place, Registration((KEY,)))
    return index


def storage_class(*allowed):
    return msgspec.convert(objects.storage_class("fast", immediate=True, allowed=list(allowed)), StorageClass)


def preferred(made, lookups, policy=MAPPED, allowed=(), index=None):
    index = index or index_of("abcd", ZONE)
    call = at_once(prepare_call(made, storage_class(*allowed), options(), policy, index, lookups))
    return "".join(dict(place)[KEY] for place in call.requirement.preferred)


def takes(node, made, lookups, policy=PER_NODE, allowed=()):
    return at_once(may_take_claim(node, made, storage_class(*allowed), options(), policy, index_of([node]), lookups))


@pytest.mark.parametrize("source", [CLONE, RESTORE])
@pytest.mark.parametrize("key", [KEY, ZONE])
def test_an_immediate_copy_starts_where_its_source_is(source, key):
    def starts(lookups, length, **how):
        return {preferred(claim(f"copy-{n}", dataSource=source), lookups, **how)[:length] for n in range(4)}

    assert starts(source_in(key, "c"), 4) == {"cdab"}
    assert starts(source_in(key, "a", "c"), 4) == {"acbd", "cabd"}
    assert starts(source_in(key, "z"), 1, allowed=[{ZONE: ["a", "z"]}]) == {"z"}
    assert starts(source_in(key, "c"), 1, allowed=[{ZONE: ["a", "b"]}]) == {"a", "b"}
    assert starts(source_in(key, "c"), 1, policy=Policy(translate=False)) == set("abcd")


def test_the_selected_node_wins_over_the_place_of_the_source():
    placed = claim(metadata={"annotations": {SELECTED_NODE: "b"}}, dataSource=CLONE)
    assert preferred(placed, source_in(KEY, "c")) == "bcda"


def test_a_source_in_another_namespace_is_not_looked_at_without_a_grant():
    made, lookups = claim(dataSourceRef=CLONE | {"namespace": "other"}), source_in(KEY, "c", reference_grants=[])
    with pytest.raises(Refusal, match="No ReferenceGrant"):
        at_once(prepare_call(made, storage_class(), options(cross_namespace=True), MAPPED, index_of("a"), lookups))
    assert lookups.asked == ["reference_grants"]


def test_what_a_snapshot_of_the_cluster_cannot_tell_is_not_refused():
    made = claim(dataSource=CLONE, volumeAttributesClassName="gold")
    assert preferred(made, Answers(claim=NotKnown, attributes_class=NotKnown))
    with pytest.raises(Refusal, match="VolumeAttributesClass gold does not exist"):
        preferred(made, Answers(claim=NotKnown))


@pytest.mark.parametrize("selector", [{}, {"matchLabels": {}, "matchExpressions": []}])
def test_a_claim_may_have_an_empty_selector(selector):
    assert preferred(claim(selector=selector), Answers()) == preferred(claim(), Answers())


def test_a_per_node_sidecar_reads_its_node_only_for_labels_that_the_driver_does_not_report():
    placed, lookups = claim(metadata={"annotations": {SELECTED_NODE: "a"}}), Answers(node_labels={"nvram": "true"})
    assert preferred(placed, lookups, PER_NODE, [{KEY: ["a", "b"]}], index_of("a")) == "ab"
    assert not lookups.asked
    assert preferred(placed, lookups, PER_NODE, [{"nvram": ["true"]}], index_of("a")) == "a"
    with pytest.raises(Refusal, match="Node a has nvram=true"):
        preferred(placed, lookups, PER_NODE, [{"nvram": ["false"]}], index_of("a"))


@pytest.mark.parametrize("source", [CLONE, RESTORE])
def test_only_a_node_that_reaches_the_source_takes_a_copy(source):
    assert [node for node in "abc" if takes(node, claim(dataSource=source), source_in(KEY, "b"))] == ["b"]
    with pytest.raises(Refusal, match="does not exist"):
        takes("a", claim(dataSource=source), Answers())


def test_a_snapshot_of_a_per_node_snapshotter_is_restored_by_its_node():
    lookups = source_in(KEY, "a", "b")
    content = lookups.answers["snapshot_content"]
    metadata = msgspec.structs.replace(content.metadata, labels={"snapshot.storage.kubernetes.io/managed-by": "b"})
    lookups.answers["snapshot_content"] = msgspec.structs.replace(content, metadata=metadata)
    assert [node for node in "ab" if takes(node, claim(dataSource=RESTORE), lookups)] == ["b"]


def test_a_node_takes_a_claim_only_if_the_class_and_the_selector_allow_it():
    lookups = Answers(node_labels={"nvram": "true"})
    assert takes("a", claim(), lookups, allowed=[{"nvram": ["true"]}])
    assert not takes("a", claim(), lookups, allowed=[{"nvram": ["false"]}])
    assert not takes("a", claim(), lookups, Policy(per_node=True, node_selector=parse_selector("!nvram")))


def test_a_look_up_that_waits_cannot_be_run_at_once():
    with pytest.raises(RuntimeError, match="event loop"):
        at_once(asyncio.sleep(0))


def test_without_topology_a_call_names_no_place_and_the_node_selector_still_holds():
    def call(policy):
        placed = claim(metadata={"annotations": {SELECTED_NODE: "a"}})
        return at_once(prepare_call(placed, storage_class(), options(topology=False), policy, index_of("a"), Answers()))

    assert call(Policy()).requirement is None
    with pytest.raises(Refusal, match="does not match --topology-node-selector"):
        call(Policy(node_selector=parse_selector("nvram")))


def test_a_claim_that_no_node_can_serve_is_taken_so_that_its_fault_is_reported():
    assert takes("a", claim(accessModes=["Sometimes"]), Answers())


def test_without_translation_any_node_takes_a_copy():
    assert takes("a", claim(dataSource=CLONE), source_in(KEY, "b"), Policy(per_node=True, translate=False))


def test_the_drivers_word_on_its_node_wins_over_the_nodes_label():
    lookups = Answers(node_labels={KEY: "stale", "nvram": "true"})
    assert takes("a", claim(), lookups, allowed=[{KEY: ["a"], "nvram": ["true"]}])


@pytest.mark.parametrize(("source", "asked"), [(CLONE, "claim"), (RESTORE, "snapshot")])
def test_nothing_is_looked_up_by_an_empty_name(source, asked):
    lookups = Answers()
    with pytest.raises(Refusal, match="does not exist"):
        preferred(claim(dataSource=source), lookups)
    assert lookups.asked == [asked]
