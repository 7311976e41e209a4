"""The indexes that make plan fast must give the answers of plain sets and of a fresh start."""

import random

import pytest
from msgspec.structs import replace

from provisioner.cli import common
from provisioner.cli.sidecar import flags
from provisioner.diagnose.scheduler.nodes.node_set import Coverage, Numbering
from provisioner.diagnose.scheduler.pods.counts import DomainCounts
from provisioner.diagnose.scheduler.pods.index import PodFilter
from provisioner.diagnose.scheduler.verdict import Verdict
from provisioner.diagnose.state.cluster_state import ClusterState, key_of
from provisioner.diagnose.state.contents import Contents
from tests.unit.diagnose.running import saved
from tests.unit.diagnose.scenes import RandomCluster


@pytest.mark.parametrize("seed", range(10))
def test_a_node_set_behaves_as_a_set_of_names(seed):
    chance = random.Random(seed)
    names = [f"n{number}" for number in range(150)]
    numbering = Numbering(names)
    plain = [set(chance.sample(names, chance.choice([0, 1, 40, 150]))) for _ in range(4)]
    sets = [numbering.set_of(one) for one in plain]
    one, other = sets[:2]
    assert list(one) == sorted(plain[0]) and len(one) == len(plain[0]) and one.first == min(plain[0], default="")
    assert [name for name in [*names, "unknown"] if name in one] == [name for name in names if name in plain[0]]
    assert one & other == plain[0] & plain[1] and one | other == plain[0] | plain[1]
    assert one - plain[1] == plain[0] - other == plain[0] - plain[1]

    coverage = Coverage(sets, numbering.set_of(()))
    while sets:
        coverage.remove(sets.pop())
        assert coverage.nodes == set().union(*plain[: len(sets)])


def answer(cluster, pod):
    verdict = Verdict(cluster, pod)
    return list(verdict.usable), verdict.scores.sets, [clause for _, clause in verdict.conflict()]


@pytest.mark.parametrize("seed", range(6))
def test_indexes_that_follow_placed_and_evicted_pods_agree_with_fresh_ones(tmp_path, seed):
    chance = random.Random(seed)
    scene = RandomCluster(seed, probes=40)
    snapshot = ClusterState(0)
    Contents([str(saved(tmp_path, scene.objects + scene.probes))]).lay_over(snapshot)
    settings = flags.parse([])
    cluster = common.cluster_of(snapshot, settings)
    waiting = [pod for pod in snapshot.pods.values() if not pod.spec.node_name]
    while waiting:
        fresh = common.cluster_of(snapshot, settings)
        for pod in waiting[-8:]:
            assert answer(cluster, pod) == answer(fresh, pod)
        pod = waiting.pop()
        placed = replace(pod, spec=replace(pod.spec, node_name=chance.choice(scene.nodes)))
        cluster.place(placed)
        snapshot.pods[key_of(pod)] = placed
        if chance.random() < 0.4:
            key = chance.choice(sorted(cluster.pod_index.pods))
            cluster.evict(key)
            del snapshot.pods[key]


@pytest.mark.parametrize("seed", range(6))
def test_pods_that_are_counted_at_once_come_to_the_same_as_one_by_one(tmp_path, seed):
    chance = random.Random(seed)
    snapshot = ClusterState(0)
    Contents([str(saved(tmp_path, RandomCluster(seed, probes=0).objects))]).lay_over(snapshot)
    cluster = common.cluster_of(snapshot, flags.parse([]))
    nodes, pods = cluster.nodes, cluster.pod_index.pods.values()
    every_pod = PodFilter(labels=(), namespaces=(), namespace_labels=())
    assert pods
    for key in sorted({key for labels in nodes.labels.values() for key in labels}):
        eligible = nodes.named(name for name in nodes.all if chance.random() < 0.7)
        one_by_one = DomainCounts(nodes, key, eligible)
        for pod in pods:
            one_by_one.update(pod, present=True)
        assert cluster.pod_index.counts(every_pod, key, eligible).levels.sets == one_by_one.levels.sets
