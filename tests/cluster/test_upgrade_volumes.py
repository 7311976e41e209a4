"""upgrade-volumes, under its shipped permissions."""

import json
import signal

import pytest

from provisioner.devcluster import objects
from provisioner.devcluster.objects import DRIVER_ZONE, ZONE
from tests.harness import MAP_ZONE, affinity, eventually, run_cli, wait_for_volume
from tests.harness.labelling import BETA_REGION, BETA_ZONE, REGION, Shipped, labels_of, node_of, volume


@pytest.fixture
def command(cluster):
    made = Shipped(cluster, "upgrade-volumes")
    yield made
    assert made.forbidden() == []


def stored(api):
    return {pv["metadata"]["name"]: pv for pv in api.list("PersistentVolume")}


def test_it_plans_then_upgrades_once_and_skips_what_would_lose_a_node(cluster, api, command):
    nodes = {"a": {ZONE: "a", REGION: "r"}, "b": {ZONE: "b", REGION: "r"}, "old-node": {BETA_ZONE: "c"}}
    api.create_all(obj for name, labels in nodes.items() for obj in objects.node(name, labels, None))
    in_tree = {"awsElasticBlockStore": {"volumeID": "aws://a/vol-1"}}
    api.create_all(
        [
            volume("beta", labels={BETA_ZONE: "a", BETA_REGION: "r", "team": "db"}, source=in_tree),
            volume("either", labels={ZONE: "b__a"}),
            volume("needs-beta", labels={BETA_ZONE: "c"}),
            volume("at-odds", labels={BETA_ZONE: "a", ZONE: "b"}),
            volume("vendor", driver="ebs.csi.aws.com", terms=[{"topology.ebs.csi.aws.com/zone": ["a"]}]),
            volume("modern", labels={BETA_ZONE: "a__b"}, terms=[{ZONE: ["a"]}]),
            volume("plain"),
        ]
    )
    before = stored(api)
    plan = command.run(*command.args[1:])
    assert f"New affinity {REGION}=r,{ZONE}=a, and new labels {REGION}=r, {ZONE}=a.\n  no claim: beta\n" in plan
    assert f"admits today (old-node): old-node lacks {ZONE}=c.\n  no claim: needs-beta\n" in plan
    assert "disagree.\n  no claim: at-odds\n" in plan
    assert "2 to upgrade, 1 with a vendor key, 2 skipped, 2 with nothing to do. Nothing was changed" in plan
    assert (stored(api), command.writes()) == (before, [])

    assert "[1/2] upgraded beta\n[2/2] upgraded either\n" in command.run("--apply")
    after = stored(api)
    assert labels_of(after["beta"]) == {BETA_ZONE: "a", BETA_REGION: "r", "team": "db", ZONE: "a", REGION: "r"}
    assert affinity(after["beta"]) == [{ZONE: ["a"], REGION: ["r"]}]
    assert affinity(after["either"]) == [{ZONE: ["a", "b"]}]
    assert {name for name in after if after[name] != before[name]} == {"beta", "either"}

    cluster.forget_requests()
    assert "0 upgraded" in command.run("--apply")
    assert (stored(api), command.writes()) == (after, [])


def test_the_scheduler_admits_the_same_nodes_before_and_after(api, command, controller_manager, scheduler):
    nodes = {"standard": {ZONE: "a"}, "beta": {BETA_ZONE: "b"}, "elsewhere": {ZONE: "c"}}
    api.create_all(obj for name, labels in nodes.items() for obj in objects.node(name, labels, None))
    volumes = {"beta-a": {BETA_ZONE: "a"}, "beta-b": {BETA_ZONE: "b"}, "standard-b": {ZONE: "b"}}
    for name, labels in volumes.items():
        api.create_all([volume(name, labels=labels), objects.claim(name, "", volumeName=name)])
    for name in volumes:
        api.wait("PersistentVolumeClaim", name, lambda claim: claim["status"]["phase"] == "Bound")

    # For a PV's labels, and for its affinity in the words of older and of newer schedulers.
    refusals = ("volume zone", "volume node affinity conflict", "didn't match")

    def placed(round):
        api.create_all(objects.pod(f"{name}-{round}", [name]) for name in volumes)
        api.wait("Pod", f"standard-b-{round}", lambda pod: any(reason in str(pod) for reason in refusals))
        return [node_of(api, f"{name}-{round}") for name in ("beta-a", "beta-b")]

    assert placed(1) == ["standard", "beta"]
    assert "2 upgraded, 1 skipped" in command.run("--apply")
    assert placed(2) == ["standard", "beta"]


def test_a_volume_that_changed_since_the_plan_is_judged_again(api, command, proxy, workspace):
    api.create(volume("moved", labels={ZONE: "a"}))
    command.go_through(proxy)
    write = proxy.hold("patch", "persistentvolumes")
    running = command.child(workspace, "--apply")
    write.wait()
    api.patch("PersistentVolume", "moved", {"metadata": {"labels": {ZONE: "b"}}})
    write.release()
    assert running.wait() == 0
    assert affinity(api.get("PersistentVolume", "moved")) == [{ZONE: ["b"]}]


def test_an_interrupted_run_reports_what_it_has_changed(api, command, proxy, workspace):
    api.create_all(volume(name, labels={ZONE: "a"}) for name in ("one", "two", "three"))
    command.go_through(proxy)
    first = proxy.hold("patch", "persistentvolumes", after=True)
    running = command.child(workspace, "--apply")
    first.wait()
    running.signal(signal.SIGTERM)
    first.release()
    assert running.wait() == 143
    changed = sum(bool(affinity(pv)) for pv in api.list("PersistentVolume"))
    assert f"\n{changed} upgraded, " in running.log
    assert "Nothing was changed" not in running.log


def test_one_volume_that_cannot_be_written_does_not_stop_the_others(cluster, api, command):
    api.create_all(volume(name, labels={ZONE: "a"}) for name in ("first", "second"))
    rule = {"op": "replace", "path": "/rules/0/verbs", "value": ["get", "list"]}
    named = {"apiGroups": [""], "resources": ["persistentvolumes"], "resourceNames": ["second"], "verbs": ["patch"]}
    api.patch(
        "ClusterRole", "csi-provisioner-upgrade-volumes", [rule, {"op": "add", "path": "/rules/-", "value": named}]
    )
    assert "first (No permission to patch persistentvolumes" in command.run("--apply", status=1)
    assert [affinity(pv) for pv in stored(api).values()] == [[], [{ZONE: ["a"]}]]
    cluster.forget_requests()

    refused = run_cli("upgrade-volumes", f"--kubeconfig={cluster.kubeconfig('nobody')}")
    assert (refused.returncode, "No permission to list nodes" in refused.stderr) == (2, True)


def test_the_documented_steps_re_create_a_volume_and_keep_its_disk(
    api, command, driver, start_sidecar, controller_manager, scheduler
):
    api.create_all([*objects.zonal_nodes(["a", "b"]), objects.storage_class("fast")])
    start_sidecar(driver, "--topology-translation=off")
    claim = api.create(objects.claim("data", "fast", node="b-1", driver=objects.DRIVER))
    name = wait_for_volume(api, claim)["metadata"]["name"]
    api.wait("PersistentVolumeClaim", "data", lambda each: each["status"]["phase"] == "Bound")
    old, disks = api.get("PersistentVolume", name), driver.disks()
    assert (affinity(old), old["spec"]["persistentVolumeReclaimPolicy"]) == ([{DRIVER_ZONE: ["b"]}], "Delete")
    assert "--topology-key-map" in command.run(f"--replacement={name}", status=2)
    assert f"{DRIVER_ZONE}=b becomes {ZONE}=b.\n  namespace apps: data (PV {name})" in command.run(MAP_ZONE)
    api.create(objects.pod("first", ["data"], nodeName="b-1"))
    assert "is in use (pod first)" in command.run(f"--replacement={name}", MAP_ZONE, status=2)
    api.delete("Pod", "first")

    replacement = json.loads(command.run(f"--replacement={name}", MAP_ZONE))
    api.patch("PersistentVolume", name, {"spec": {"persistentVolumeReclaimPolicy": "Retain"}})
    api.delete("PersistentVolume", name)
    api.patch("PersistentVolume", name, {"metadata": {"finalizers": None}})
    api.wait("PersistentVolumeClaim", "data", lambda each: each["status"]["phase"] == "Lost")
    api.create(replacement)
    api.wait("PersistentVolumeClaim", "data", lambda each: each["status"]["phase"] == "Bound")

    new = api.get("PersistentVolume", name)
    assert (affinity(new), labels_of(new)) == ([{ZONE: ["b"]}], {ZONE: "b"})
    assert new["spec"] | {"nodeAffinity": None} == old["spec"] | {"nodeAffinity": None}
    api.create(objects.pod("user", ["data"]))
    assert node_of(api, "user") == "b-1"
    assert (driver.disks(), driver.calls("DeleteVolume")) == (disks, [])

    api.delete("Pod", "user")
    api.delete("PersistentVolumeClaim", "data")
    eventually(lambda: not driver.disks(), what="the reclaim policy to act as before")
