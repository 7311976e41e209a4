"""label-nodes with an inventory, under its shipped permissions."""

import pytest

from provisioner.devcluster import objects
from provisioner.devcluster.objects import HOSTNAME
from tests.harness import eventually, stays, wait_for_event
from tests.harness.labelling import HOST, RACK, Shipped, labels_of, volume


@pytest.fixture
def command(cluster):
    made = Shipped(cluster, "label-nodes")
    yield made
    assert made.forbidden() == []


@pytest.fixture
def inventory(tmp_path):
    return tmp_path / "nodes"


def write(inventory, *rows):
    inventory.write_text("\n".join(["node,physical-host,rack", *rows, ""]))


def add_nodes(api, **labels):
    api.create_all(obj for name, own in labels.items() for obj in objects.node(name, own, None))


def labels(api):
    found = {node["metadata"]["name"]: labels_of(node) for node in api.list("Node")}
    return {name: {key: value for key, value in own.items() if key != HOSTNAME} for name, own in found.items()}


def test_it_plans_then_sets_only_its_own_labels_on_the_nodes_that_it_knows(cluster, api, command, inventory):
    add_nodes(api, n1={"team": "db"}, n2={HOST: "old", RACK: "kept"}, stranger={HOST: "theirs"})
    sheet = "\ufeffOur machines;;\r\n\r\nNode;Physical-Host;RACK\r\nn1;h1;r1\r\n;;\r\nn2;h2;\r\nabsent;h3;r1\r\n"
    inventory.write_bytes(sheet.encode())
    before = labels(api)
    plan = command.run(f"--inventory={inventory}")
    assert f"n1: {HOST}=h1, {RACK}=r1\n" in plan
    assert f"n2: {HOST}: old -> h2\n" in plan
    assert "left alone: stranger" in plan
    assert "not in the cluster: absent" in plan
    assert (labels(api), command.writes()) == (before, [])

    command.run(f"--inventory={inventory}", "--apply")
    assert labels(api) == before | {"n1": {"team": "db", HOST: "h1", RACK: "r1"}, "n2": {HOST: "h2", RACK: "kept"}}
    assert [event["involvedObject"]["name"] for event in api.list("Event")] == ["n2"]

    cluster.forget_requests()
    assert "0 labelled, 2 already right" in command.run(f"--inventory={inventory}", "--apply")
    assert command.writes() == []


def test_the_keys_can_be_chosen_and_the_inventory_can_be_yaml(api, command, inventory):
    add_nodes(api, n1={HOST: "theirs"})
    inventory.write_text("- node: n1\n  physical-host: h1\n  rack: 010\n")
    command.run(f"--inventory={inventory}", "--apply", "--physical-host-label=x.io/host", "--rack-label=x.io/rack")
    assert labels(api) == {"n1": {HOST: "theirs", "x.io/host": "h1", "x.io/rack": "010"}}


def test_a_mistake_in_the_inventory_is_named_by_its_line_and_nothing_changes(api, command, inventory):
    add_nodes(api, n1={}, n2={})
    write(inventory, "n1,h1,r1", "n2,h2,r1", "n2,h3,r1", "n3,h4,rack four")
    text = command.run(f"--inventory={inventory}", "--apply", status=2)
    assert "line 4: node n2 is listed twice" in text
    assert "line 5: the rack 'rack four' is not a label value" in text
    assert command.writes() == []


def test_watching_follows_a_migration_and_reports_what_it_breaks(api, command, inventory, workspace):
    add_nodes(api, n1={}, n2={}, n3={})
    write(inventory, "n1,h1,r1", "n2,h2,r1", "n3,h3,r2", "late,h4,r2")
    apart = {"labels": {"app": "db"}, "affinity": objects.apart({"app": "db"}, HOST)}
    pods = [api.create(objects.pod(f"db-{n}", [f"data-{n}"], nodeName=f"n{n}", **apart)) for n in (1, 2, 3)]
    volumes = [
        api.create(volume(f"pv-{n}", terms=[{HOST: [f"h{n}"]}], claimRef={"namespace": "apps", "name": f"data-{n}"}))
        for n in (1, 2, 3)
    ]
    args = [arg.replace("/inventory/nodes", str(inventory)) for arg in command.args[1:]]
    running = command.child(workspace, *args)
    eventually(lambda: "Watching" in running.log)
    assert labels(api)["n2"] == {HOST: "h2", RACK: "r1"}
    add_nodes(api, late={})
    eventually(lambda: labels(api)["late"] == {HOST: "h4", RACK: "r2"})

    write(inventory, "n1,h9,r1", "n2,h1,r1", "n2,h2,r1")
    eventually(lambda: "line 4: node n2 is listed twice" in running.log)
    assert (labels(api)["n1"][HOST], api.list("Event")) == ("h1", [])

    write(inventory, "n1,h1,r1", "n2,h1,r1", "n3,h3,r2")
    wait_for_event(api, api.get("Node", "n2"), "NodeMoved", "h2 -> h1")
    wait_for_event(api, pods[0], "AntiAffinityBroken", "with apps/db-2 on node n2")
    wait_for_event(api, pods[1], "AntiAffinityBroken", "with apps/db-1 on node n1")
    wait_for_event(api, volumes[1], "NodeAffinityBroken", "where pod apps/db-2 uses it")
    assert (labels(api)["n2"][HOST], labels(api)["late"][HOST]) == ("h1", "h4")
    assert running.stop() == 0
    assert len(api.list("Event")) == 4
    assert running.log.count("is broken") == 3


def test_watching_without_apply_only_tells(api, command, inventory, workspace):
    add_nodes(api, n1={HOST: "h1"})
    api.create(volume("local", terms=[{HOST: ["h1"]}]))
    write(inventory, "n1,h1,")
    running = command.child(workspace, f"--inventory={inventory}", "--watch", "--interval=50ms")
    eventually(lambda: "Watching" in running.log)
    write(inventory, "n1,h2,")
    eventually(lambda: "would break: The node affinity of PV local" in running.log)
    stays(lambda: running.log.count("h1 -> h2") == 1, 0.3)
    assert command.writes() == []
