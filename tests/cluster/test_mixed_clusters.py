"""Pods and their volumes stay off the nodes that cannot use the driver, or cannot reach a copy's source."""

from provisioner.devcluster import objects
from provisioner.devcluster.objects import SELECTED_NODE, ZONE
from tests.harness import affinity, bind, handed_claim, wait_for_volume
from tests.harness.asking import refusal
from tests.harness.labelling import node_of

EBS, EBS_ZONE = "ebs.csi.aws.com", "topology.ebs.csi.aws.com/zone"
COMPUTE = "eks.amazonaws.com/compute-type"


def wait_until_its_volume_keeps_it_out(api, name, claim, node_labels):
    api.create(objects.pod(name, [claim], nodeSelector=node_labels))
    pod = api.wait("Pod", name, lambda pod: pod["status"].get("conditions"))
    assert not pod["spec"].get("nodeName")
    message = pod["status"]["conditions"][0]["message"]
    assert "volume node affinity conflict" in message or "PersistentVolume's node affinity" in message


def test_a_translated_pv_shuts_out_fargate_and_takes_a_new_node_of_its_zone(
    api, start_driver, start_sidecar, controller_manager, scheduler
):
    api.create_all(
        [
            *objects.node("ec2", {ZONE: "a", EBS_ZONE: "a"}, [EBS_ZONE], EBS),
            *objects.node("fargate", {ZONE: "a", COMPUTE: "fargate"}, None),
            *objects.node("metal", {ZONE: "a", "kind": "metal"}, [], "other.example.com"),
            objects.storage_class("fast", EBS),
        ]
    )
    driver = start_driver(name=EBS)
    start_sidecar(driver, "--topology-node-grace=0s", "--topology-node-selector=kind!=metal")
    misplaced = api.create(handed_claim("misplaced", "fast", "metal", EBS))
    claim = api.create(objects.claim("data", "fast"))
    api.create(objects.pod("first", ["data"], nodeSelector={EBS_ZONE: "a"}))

    assert node_of(api, "first") == "ec2"
    pv = wait_for_volume(api, claim)
    assert affinity(pv) == [{ZONE: ["a"]}]
    wait_until_its_volume_keeps_it_out(api, "on-fargate", "data", {COMPUTE: "fargate"})
    wait_until_its_volume_keeps_it_out(api, "on-metal", "data", {"kind": "metal"})

    # An autoscaler's template has the standard label, and not yet the driver's key.
    api.create_all(objects.node("template", {ZONE: "a", "group": "new"}, None))
    api.create(objects.pod("on-template", ["data"], nodeSelector={"group": "new"}))
    assert node_of(api, "on-template") == "template"

    refusal(api, misplaced, "Node metal does not match --topology-node-selector")
    api.wait("PersistentVolumeClaim", "misplaced", lambda claim: SELECTED_NODE not in claim["metadata"]["annotations"])
    assert len(driver.calls("CreateVolume")) == 1


def test_in_per_node_mode_the_node_that_reaches_the_source_takes_a_clone(api, start_driver, start_sidecar):
    api.create(objects.storage_class("local", immediate=True, allowed=[{"nvram": ["true"]}]))
    drivers = {}
    # Left to the election alone, the quick node would win.
    for node, delay in (("quick", "0s"), ("slow", "1s")):
        api.create_all(objects.node(node, {"nvram": "true"}, None))
        drivers[node] = start_driver(per_node=True, node_id=node)
        flags = ("--node-deployment", f"--node-deployment-base-delay={delay}", "--http-endpoint=")
        start_sidecar(drivers[node], *flags, env={"NODE_NAME": node})
    original = api.create(handed_claim("original", "local", "slow"))
    source = wait_for_volume(api, original)
    bind(api, original, source)
    wait_for_volume(api, api.create(handed_claim("elsewhere", "local", "quick")))

    copy = handed_claim("copy", "local", dataSource={"kind": "PersistentVolumeClaim", "name": "original"})
    assert affinity(wait_for_volume(api, api.create(copy))) == affinity(source)
    assert len(drivers["quick"].calls("CreateVolume")) == 1
