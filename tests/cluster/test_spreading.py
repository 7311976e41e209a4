"""With the labels from label-nodes, the real scheduler and the sidecar spread pods and their volumes together."""

import pytest

from provisioner.devcluster import objects
from provisioner.devcluster.objects import DRIVER_ZONE, ZONE
from tests.harness import MAP_ZONE, affinity
from tests.harness.labelling import HOST, RACK, Shipped, labels_of, node_of

DRIVER_RACK, DRIVER_HOST = (DRIVER_ZONE.replace("/zone", level) for level in ("/rack", "/node"))
# Most nodes share one host, so a scheduler that only spread pods over nodes would fail these tests.
NODES = {f"vm{n}": ("a", "r1", "h1") for n in range(6)} | {"vm6": ("a", "r2", "h2"), "vm7": ("b", "r3", "h3")}


@pytest.fixture(autouse=True)
def _labelled(cluster, api, driver, start_sidecar, controller_manager, scheduler, tmp_path):
    for name, (zone, rack, host) in NODES.items():
        own = {DRIVER_ZONE: zone, DRIVER_RACK: rack, DRIVER_HOST: host}
        api.create_all(objects.node(name, {ZONE: zone, **own}, list(own)))
    rows = [f"{name},{host},{rack}\n" for name, (_, rack, host) in NODES.items()]
    (tmp_path / "nodes.csv").write_text("".join(["node,physical-host,rack\n", *rows]))
    Shipped(cluster, "label-nodes").run(f"--inventory={tmp_path / 'nodes.csv'}", "--apply")
    start_sidecar(driver, MAP_ZONE, f"--topology-key-map={DRIVER_RACK}={RACK},{DRIVER_HOST}={HOST}")
    api.create(objects.storage_class("fast"))


def place(api, pod, claim, key):
    """The value of this label on the pod's node, after checking that its volume is there too."""
    value = labels_of(api.get("Node", node_of(api, pod)))[key]
    pv = api.get("PersistentVolume", api.get("PersistentVolumeClaim", claim)["spec"]["volumeName"])
    assert [term[key] for term in affinity(pv)] == [[value]]
    return value


def test_required_anti_affinity_puts_pods_and_volumes_on_different_hosts(api, driver):
    api.create(objects.stateful_set("db", "fast", 3, affinity=objects.apart({"app": "db"}, HOST)))
    assert sorted(place(api, f"db-{n}", f"data-db-{n}", HOST) for n in range(3)) == ["h1", "h2", "h3"]
    assert sorted(disk.segments[0][DRIVER_HOST] for disk in driver.disks()) == ["h1", "h2", "h3"]

    api.patch("StatefulSet", "db", {"spec": {"replicas": 4}})
    api.wait("Pod", "db-3", lambda pod: "anti-affinity" in str(pod["status"]["conditions"]))
    assert len(driver.disks()) == 3


def test_preferred_anti_affinity_puts_pods_and_volumes_in_different_racks(api, driver):
    term = {"labelSelector": {"matchLabels": {"app": "db"}}, "topologyKey": RACK}
    preferred = {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "podAffinityTerm": term}]}
    api.create(objects.stateful_set("db", "fast", 3, affinity={"podAntiAffinity": preferred}))
    assert sorted(place(api, f"db-{n}", f"data-db-{n}", RACK) for n in range(3)) == ["r1", "r2", "r3"]
    assert sorted(disk.segments[0][DRIVER_RACK] for disk in driver.disks()) == ["r1", "r2", "r3"]


def test_pod_affinity_keeps_two_pods_and_their_volumes_in_one_zone(api, driver):
    term = {"labelSelector": {"matchLabels": {"app": "db"}}, "topologyKey": ZONE}
    near = {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    api.create_all(objects.claim(name, "fast") for name in ("db", "cache"))
    api.create(objects.pod("db", ["db"], labels={"app": "db"}, nodeSelector={RACK: "r3"}))
    api.create(objects.pod("cache", ["cache"], affinity=near))
    assert [place(api, name, name, ZONE) for name in ("db", "cache")] == ["b", "b"]
    assert [disk.segments[0][DRIVER_ZONE] for disk in driver.disks()] == ["b", "b"]
