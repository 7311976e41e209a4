"""The guard, on new PVs and on those that an earlier release wrote without it."""

import json

import msgspec
import pytest

from provisioner.kube.api.selectors import format_selector, node_selector_json, parse_selector
from provisioner.kube.api.types import NodeSelector, SelectorTerm, Volume
from provisioner.topology.guard import guarded_affinity, nodes_let_in, place_keys
from provisioner.topology.original import ORIGINAL_TOPOLOGY
from provisioner.topology.policy import Policy
from provisioner.topology.presets import PRESETS
from provisioner.topology.segments import ZONE, segment
from provisioner.topology.translation import translate
from tests.unit.topology.clusters import DRIVER, KEY, index_of, zonal

GCE, GKE = "pd.csi.storage.gke.io", "topology.gke.io/zone"
COMPUTE = "eks.amazonaws.com/compute-type"
WORKER = {"worker": ({GKE: "a", ZONE: "a"}, [GKE])}
BARE = {"bare": ({ZONE: "a"}, None)}


def spelled(required):
    return required and [format_selector(term.match_expressions) for term in required.node_selector_terms]


def new_pv(nodes, policy=None):
    return translate(index_of(nodes, driver=GCE), policy or Policy(), [segment({GKE: "a"})], now=1000)


def old_pv(*terms, reported=({GKE: "a"},), driver=GCE):
    required = NodeSelector(tuple(SelectorTerm(parse_selector(term)) for term in terms))
    annotations = {ORIGINAL_TOPOLOGY: json.dumps(reported)} if reported else {}
    spec = {"csi": {"driver": driver, "volumeHandle": "h"}, "nodeAffinity": {"required": node_selector_json(required)}}
    return msgspec.convert({"metadata": {"name": "pv", "annotations": annotations}, "spec": spec}, Volume)


def test_a_preset_asks_for_the_drivers_key_so_a_node_without_it_is_no_objection():
    result = new_pv(WORKER | BARE)
    assert (spelled(result.required), result.objections) == ([f"{ZONE} in (a),{GKE}"], ())
    assert place_keys(result.required) == {ZONE}


def test_a_key_map_leaves_the_label_alone_but_a_value_map_keeps_the_guard():
    assert spelled(new_pv(WORKER | BARE, Policy(key_map={GKE: ZONE})).required) == [f"{ZONE} in (a)"]
    assert spelled(new_pv(WORKER, Policy(value_map={GKE: {"a": ("a", "b")}})).required) == [f"{ZONE} in (a,b),{GKE}"]


@pytest.mark.parametrize(
    ("labels", "translated"),
    [({GKE: "a", ZONE: "a"}, True), ({GKE: "a"}, False), ({GKE: "b", ZONE: "a"}, False), ({GKE: "b"}, True)],
)
def test_a_node_that_has_the_key_counts_even_without_a_csinode(labels, translated):
    assert new_pv(WORKER | {"virtual": (labels, None)}).changed == translated


def test_an_old_pv_gets_the_guard_in_its_translated_terms_only():
    index = index_of(WORKER | BARE, driver=GCE)
    reported = [{GKE: "a"}, {GKE: "b"}, {ZONE: "c"}]
    pv = old_pv(f"{ZONE}=a,!metal", f"{GKE}=b,{ZONE}=a", f"{ZONE}=c", reported=reported)
    guarded = spelled(guarded_affinity(pv, index, Policy()))
    assert guarded == [f"{ZONE} in (a),!metal,{GKE}", f"{GKE} in (b),{ZONE} in (a)", f"{ZONE} in (c)"]
    assert nodes_let_in(pv, index) == ["bare"]

    mended = old_pv(*guarded, reported=reported)
    assert (guarded_affinity(mended, index, Policy()), nodes_let_in(mended, index)) == (None, [])


def test_an_old_ebs_pv_gets_the_exclusion():
    pv = old_pv(f"{ZONE}=a", reported=[{KEY: "a"}], driver=DRIVER)
    guarded = guarded_affinity(pv, index_of(zonal("a")), Policy())
    assert spelled(guarded) == [f"{ZONE} in (a),{COMPUTE} notin (fargate,auto,hybrid)"]


@pytest.mark.parametrize(
    ("nodes", "reported", "policy"),
    [
        pytest.param(WORKER, [], Policy(), id="the driver itself reported the label"),
        pytest.param(WORKER, [{GKE: "a"}], Policy(key_map={GKE: ZONE}), id="the operator vouches for the label"),
        pytest.param({"new": ({ZONE: "a"}, [ZONE])}, [{GKE: "a"}], Policy(), id="the driver has dropped its key"),
    ],
)
def test_an_old_pv_is_left_alone(nodes, reported, policy):
    pv, index = old_pv(f"{ZONE}=a", reported=reported), index_of(nodes, driver=GCE)
    assert (guarded_affinity(pv, index, policy), nodes_let_in(pv, index)) == (None, [])


@pytest.mark.parametrize("driver", sorted(PRESETS.keys() - {DRIVER}))
def test_every_preset_but_that_of_ebs_asks_for_its_key(driver):
    [(key, label)] = PRESETS[driver].items()
    index = index_of({"worker": ({key: "a", label: "a"}, [key])}, driver=driver)
    assert spelled(translate(index, Policy(), [segment({key: "a"})], now=1000).required) == [f"{label} in (a),{key}"]
