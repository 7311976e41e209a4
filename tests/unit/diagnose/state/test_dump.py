"""The one pass over a cluster's dump gives what the general reader gives, or leaves the file to it."""

import json

import pytest

from provisioner.devcluster.objects import named, pod
from provisioner.diagnose.state.documents import objects_in
from provisioner.diagnose.state.dump import objects_in_dump
from provisioner.diagnose.state.kinds import KINDS
from tests.unit.diagnose.scenes import RandomCluster, controller, lease, stored, warning

WEB = pod("web", ["data"])


def saved_by_a_server(obj):
    return {"apiVersion": KINDS[obj["kind"]].resource.api_version} | stored(obj)


def dump_of(items):
    return json.dumps({"apiVersion": "v1", "items": items, "kind": "List"})


@pytest.mark.parametrize("seed", range(5))
def test_a_dump_reads_as_its_objects_do_one_by_one(seed):
    scene = RandomCluster(seed, probes=20)
    others = [controller("--leader-election"), lease(0), warning(WEB, "FailedMount", "no disk")]
    items = [saved_by_a_server(obj) for obj in scene.objects + scene.probes + others]
    one_by_one = objects_in("\n".join(map(json.dumps, items)))
    assert len(one_by_one) == len(items)
    assert objects_in_dump(dump_of(items)) == one_by_one


NOT_PLAIN = {
    "a manifest, whose spelling must be checked": {"apiVersion": "v1"} | WEB,
    "a kind that we do not use": stored(named("ConfigMap", "settings")),
    "a custom resource with the name of one of ours": stored(named("Node", "n")) | {"apiVersion": "longhorn.io/v1"},
    "a field of the wrong type": saved_by_a_server(WEB) | {"spec": []},
}


@pytest.mark.parametrize("item", NOT_PLAIN.values(), ids=NOT_PLAIN)
def test_any_other_list_is_left_to_the_general_reader(item):
    assert objects_in_dump(dump_of([saved_by_a_server(WEB)]))
    assert objects_in_dump(dump_of([saved_by_a_server(WEB), item])) is None
