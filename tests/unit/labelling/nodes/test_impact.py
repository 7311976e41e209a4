import msgspec
import pytest

from provisioner.devcluster import objects
from provisioner.kube.api.pods import Pod
from provisioner.kube.api.types import Object, Volume
from provisioner.labelling.ec2 import placement_of
from provisioner.labelling.nodes.impact import Move
from provisioner.labelling.nodes.labels import HOST, RACK, Machine, relabels
from tests.harness.labelling import volume

KEYS = {HOST: "host", RACK: "rack"}
NODES = {"n1": Machine({"host": "h1"}), "n2": Machine({"host": "h2"}), "n3": Machine({"host": "h2"})}
SPACES = [msgspec.convert(objects.named("Namespace", "other", metadata={"labels": {"team": "db"}}), Object)]
DB = {"labelSelector": {"matchLabels": {"app": "db"}}, "topologyKey": "host"}


def move(**hosts):
    return Move(NODES, relabels(NODES, {name: {HOST: host} for name, host in hosts.items()}, KEYS))


def pod(name, node, term=None, namespace="apps", claims=()):
    weighted = [{"weight": 1, "podAffinityTerm": term}] if term else []
    anti = {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": weighted}}
    made = objects.pod(name, claims, labels={"app": "db"}, namespace=namespace, nodeName=node, affinity=anti)
    return msgspec.convert(made, Pod)


def names(broken):
    return [each.about.name for each in broken]


@pytest.mark.parametrize(
    ("term", "namespace", "broken"),
    [
        (DB, "apps", True),
        (DB, "other", False),
        (DB | {"namespaces": ["other"]}, "other", True),
        (DB | {"namespaces": ["other"]}, "apps", False),
        (DB | {"namespaceSelector": {}}, "other", True),
        (DB | {"namespaceSelector": {"matchLabels": {"team": "db"}}}, "other", True),
        (DB | {"namespaceSelector": {"matchLabels": {"team": "db"}}}, "apps", False),
        (DB | {"topologyKey": "rack"}, "apps", False),
        (DB | {"labelSelector": None}, "apps", False),
        (DB | {"labelSelector": {"matchExpressions": [{"key": "app", "operator": "DoesNotExist"}]}}, "apps", False),
    ],
)
def test_a_term_is_read_as_the_scheduler_reads_it(term, namespace, broken):
    pods = [pod("shy", "n1", term), pod("newcomer", "n2", namespace=namespace)]
    assert names(move(n2="h1").broken_pods(pods, SPACES)) == ["shy"] * broken


def test_a_swap_and_pods_that_were_together_before_are_not_blamed_on_the_move():
    assert not names(move(n1="h2", n2="h1").broken_pods([pod("a", "n1", DB), pod("b", "n2", DB)], SPACES))
    assert not names(move(n2="h9", n3="h9").broken_pods([pod("a", "n2", DB), pod("b", "n3", DB)], SPACES))


def test_a_volume_is_broken_when_it_loses_its_pods_node_or_its_last_one():
    def pv(name, *hosts):
        claim = {"namespace": "apps", "name": name}
        return msgspec.convert(volume(name, terms=[{"host": list(hosts)}], claimRef=claim), Volume)

    volumes = [pv("last", "h1"), pv("used", "h2"), pv("idle", "h2"), pv("wide", "h1", "h9"), pv("lost-before", "h7")]
    pods = [pod("user", "n2", claims=["used"])]
    broken = list(move(n1="h9", n2="h9").broken_volumes(volumes, pods))
    assert names(broken) == ["last", "used"]
    before_the_replacement, _, _ = broken[0].message.partition("replace it")
    assert "first set the PV's reclaim policy to Retain" in before_the_replacement


def test_ec2_removes_only_values_of_its_own_and_names_any_group():
    shared = {"AvailabilityZone": "z"}
    assert placement_of(shared, {"host": "h-0a", "rack": "z-g-partition-1"}, KEYS) == {HOST: None, RACK: None}
    assert placement_of(shared, {"host": "esx-1", "rack": "r1"}, KEYS) == {}
    racks = {
        placement_of(shared | {"GroupName": name, "PartitionNumber": 1}, {}, KEYS)[RACK] for name in ("a b", "a/b")
    }
    assert len(racks) == 2
    assert all(rack.replace("-", "").isalnum() for rack in racks)
