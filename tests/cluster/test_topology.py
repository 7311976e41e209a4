"""Where the driver is asked to put a volume, what its PV then says, and what a claim is told when that fails."""

import json

from provisioner.devcluster import objects
from provisioner.devcluster.objects import DRIVER, DRIVER_ZONE, SELECTED_NODE, ZONE
from tests.harness import MAP_ZONE, affinity, eventually, handed_claim, wait_for_event, wait_for_volume
from tests.harness.asking import claim_with_class, places, refusal, replace_topology, requests_for

RACK = "topology.mock.csi.example.com/rack"
ORIGINAL = "csi-provisioner/accessible-topology"
EBS, EBS_ZONE = "ebs.csi.aws.com", "topology.ebs.csi.aws.com/zone"
AZURE, AZURE_ZONE = "disk.csi.azure.com", "topology.disk.csi.azure.com/zone"
NO_RETRY = "--retry-interval-start=5m"


def requisite(api, driver, claim):
    wait_for_volume(api, claim)
    [request] = requests_for(driver, claim)
    return places(request.accessibility_requirements.requisite)


def test_each_trouble_of_a_selected_node_has_its_message_and_ends_with_the_event_that_mends_it(
    api, driver, start_sidecar
):
    zone = {DRIVER_ZONE: "a"}
    api.create_all(
        [
            objects.storage_class("fast"),
            *objects.node("no-csinode", zone, None),
            *objects.node("no-driver", zone, [DRIVER_ZONE], driver="other.example.com"),
            *objects.node("no-keys", zone, []),
            *objects.node("no-label", {}, [DRIVER_ZONE]),
        ]
    )
    told = {
        "no-driver": f"The CSINode of node no-driver does not list the driver {DRIVER}",
        "no-keys": "registered no topology keys on node no-keys",
        "no-label": f"Node no-label lacks the label {DRIVER_ZONE}",
        "no-csinode": "Node no-csinode has no CSINode",
    }
    start_sidecar(driver, NO_RETRY)
    claims = {}
    for node, text in told.items():
        claims[node] = api.create(handed_claim(node, "fast", node))
        refusal(api, claims[node], text)
    assert not driver.calls("CreateVolume")

    api.create(objects.csi_node("no-csinode", [DRIVER_ZONE]))
    # On a slow machine the claim has been handed back by now, and the scheduler would choose this node again.
    api.patch("PersistentVolumeClaim", "no-csinode", {"metadata": {"annotations": {SELECTED_NODE: "no-csinode"}}})
    api.patch("CSINode", "no-driver", {"spec": objects.csi_node("no-driver", [DRIVER_ZONE])["spec"]})
    for spec in ({"drivers": []}, objects.csi_node("no-keys", [DRIVER_ZONE])["spec"]):
        api.patch("CSINode", "no-keys", {"spec": spec})
    api.patch("Node", "no-label", {"metadata": {"labels": zone}})
    for claim in claims.values():
        assert affinity(wait_for_volume(api, claim)) == [{DRIVER_ZONE: ["a"]}]


def test_the_scheduler_gets_a_claim_back_whose_node_is_gone_or_full(api, start_driver, start_sidecar):
    api.create_all([*objects.zonal_nodes("ab"), objects.storage_class("fast"), *objects.node("bare", {}, None)])
    api.delete("Node", "b-1")
    told = {"a-1": "RESOURCE_EXHAUSTED", "b-1": "b-1 does not exist", "bare": "bare has no CSINode"}
    claims = {node: api.create(handed_claim(node, "fast", node)) for node in told}
    start_sidecar(start_driver(capacity=0), NO_RETRY)

    for node, text in told.items():
        refusal(api, claims[node], text)
        api.wait("PersistentVolumeClaim", node, lambda claim: SELECTED_NODE not in claim["metadata"]["annotations"])


def test_a_cluster_without_topology_is_counted_and_the_claim_follows_the_first_label(api, driver, start_sidecar):
    api.create_all(
        [*objects.node("bare", {}, None), *objects.node("keyless", {}, []), *objects.node("new", {}, [DRIVER_ZONE])]
    )
    start_sidecar(driver, NO_RETRY)
    claim = claim_with_class(api, "data")

    message = refusal(api, claim, "of 3 nodes, 2 have the driver, 1 registered its topology keys")
    assert "Restart the driver's node plugin" in message
    api.patch("Node", "new", {"metadata": {"labels": {DRIVER_ZONE: "a"}}})
    assert requisite(api, driver, claim) == [{DRIVER_ZONE: "a"}]


def test_a_missing_permission_is_named_in_log_and_event_and_work_starts_when_it_arrives(
    api, permissions, driver, start_sidecar
):
    api.create_all(objects.zonal_nodes("a"))
    permissions.withhold("csinodes")
    claim = claim_with_class(api, "data", "a-1")
    sidecar = start_sidecar(driver)

    refusal(api, claim, "list csinodes.storage.k8s.io")
    sidecar.wait_for_log("No permission to list csinodes.storage.k8s.io")
    permissions.restore()
    wait_for_volume(api, claim, 60)


def test_nodes_with_different_key_sets_give_the_same_request_every_time(api, driver, start_sidecar):
    old = [obj for zone in "abc" for obj in objects.node(f"old-{zone}", {DRIVER_ZONE: zone}, [DRIVER_ZONE])]
    new = objects.node("new", {DRIVER_ZONE: "a", RACK: "1"}, [RACK, DRIVER_ZONE])
    api.create_all([*old, *new, objects.storage_class("now", immediate=True), objects.storage_class("late")])
    start_sidecar(driver)
    members = api.create_all(handed_claim(f"data-web-{ordinal}", "now") for ordinal in range(8))

    zones = [{DRIVER_ZONE: zone} for zone in "abc"]
    assert [requisite(api, driver, claim) for claim in members] == [[*zones, {DRIVER_ZONE: "a", RACK: "1"}]] * 8
    homes = [affinity(wait_for_volume(api, claim))[0][DRIVER_ZONE][0] for claim in members]
    assert sorted(homes[:4]) == ["a", "a", "b", "c"] and homes == homes[:4] * 2
    assert requisite(api, driver, api.create(handed_claim("on-old", "late", "old-b"))) == zones
    assert requisite(api, driver, api.create(handed_claim("on-new", "late", "new"))) == [{DRIVER_ZONE: "a", RACK: "1"}]


def test_a_class_may_name_any_node_label_and_the_driver_sees_only_its_own_keys(api, driver, start_sidecar):
    for zone, rack, pool in (("a", "1", "gpu"), ("a", "2", "cpu"), ("b", "1", "gpu")):
        labels = {ZONE: zone, DRIVER_ZONE: zone, RACK: rack, "pool": pool}
        api.create_all(objects.node(zone + rack, labels, [DRIVER_ZONE, RACK]))
    start_sidecar(driver, MAP_ZONE)
    a1, a2, b1 = ({DRIVER_ZONE: zone, RACK: rack} for zone, rack in ("a1", "a2", "b1"))
    cases = {
        "standard": ({ZONE: ["a"]}, [{DRIVER_ZONE: "a"}, a1, a2]),
        "beta": ({"failure-domain.beta.kubernetes.io/zone": ["a"]}, [{DRIVER_ZONE: "a"}, a1, a2]),
        "plain-label": ({"pool": ["gpu"]}, [a1, b1]),
        "one-key": ({RACK: ["1"]}, [{RACK: "1"}, a1, b1]),
        "scaled-to-zero": ({ZONE: ["a", "z"], RACK: ["1"]}, [a1, {DRIVER_ZONE: "z", RACK: "1"}]),
    }
    for name, (term, wanted) in cases.items():
        assert requisite(api, driver, claim_with_class(api, name, "a1", allowed=[term])) == wanted, name

    outside = claim_with_class(api, "outside", "a2", allowed=[{"pool": ["gpu"]}])
    refusal(api, outside, "Node a2 has pool=cpu, but class outside allows only pool in (gpu)")
    assert not requests_for(driver, outside)


def test_a_preset_writes_the_standard_label_and_keeps_the_drivers_words(api, start_driver, start_sidecar):
    driver, keys = start_driver(name=EBS), [EBS_ZONE, ZONE, "kubernetes.io/os"]
    for zone in "ab":
        api.create_all(objects.node(zone, dict(zip(keys, (zone, zone, "linux"), strict=True)), keys, EBS))
    replies = {"zonal": [{EBS_ZONE: "a"}], "regional": [{EBS_ZONE: "b"}, {EBS_ZONE: "a"}], "anywhere": []}
    driver.hook = replace_topology(replies)
    start_sidecar(driver)
    zonal, regional, anywhere = (
        wait_for_volume(api, claim_with_class(api, name, "a", EBS, parameters={"reply": name})) for name in replies
    )

    assert (affinity(zonal), zonal["metadata"]["labels"]) == ([{ZONE: ["a"]}], {ZONE: "a"})
    assert (affinity(regional), regional["metadata"]["labels"]) == ([{ZONE: ["b"]}, {ZONE: ["a"]}], {ZONE: "a__b"})
    assert json.loads(regional["metadata"]["annotations"][ORIGINAL]) == replies["regional"]
    assert not affinity(anywhere) and ORIGINAL not in anywhere["metadata"]["annotations"]


def test_without_proof_the_pv_keeps_the_drivers_key_and_the_claim_learns_why(api, start_driver, start_sidecar):
    for name, own, standard in (("one", "1", "1"), ("two", "2", "2"), ("three", "3", "other"), ("flat", "", "0")):
        api.create_all(objects.node(name, {AZURE_ZONE: own, ZONE: standard}, [AZURE_ZONE], AZURE))
    api.create_all([*objects.node("windows", {ZONE: "1"}, None), *objects.node("virtual", {AZURE_ZONE: "2"}, None)])
    sidecar = start_sidecar(start_driver(name=AZURE), "--topology-node-grace=0s")
    claims = {node: claim_with_class(api, node, node, AZURE) for node in ("one", "two", "three", "flat")}

    assert {node: affinity(wait_for_volume(api, claim)) for node, claim in claims.items()} == {
        "one": [{ZONE: ["1"]}],
        "two": [{AZURE_ZONE: ["2"]}],
        "three": [{AZURE_ZONE: ["3"]}],
        "flat": [{AZURE_ZONE: [""]}],
    }
    wait_for_event(api, claims["two"], "TopologyNotTranslated", f"node virtual has {AZURE_ZONE}=2 but no label")
    wait_for_event(api, claims["three"], "TopologyNotTranslated", f"node three has {AZURE_ZONE}=3 but {ZONE}=other")
    eventually(lambda: sidecar.metric("csi_provisioner_volumes_with_vendor_keys") == 3)


def test_a_value_map_gives_a_storage_zone_its_compute_zones(api, driver, start_sidecar):
    for zone in "ab":
        api.create_all(objects.node(zone, {ZONE: zone, DRIVER_ZONE: "nova"}, [DRIVER_ZONE]))
    start_sidecar(driver, MAP_ZONE, f"--topology-value-map={DRIVER_ZONE}:nova=a|b")
    claim = claim_with_class(api, "data", "a", allowed=[{ZONE: ["a"]}])

    assert requisite(api, driver, claim) == [{DRIVER_ZONE: "nova"}]
    assert affinity(wait_for_volume(api, claim)) == [{ZONE: ["a", "b"]}]


def test_a_volume_out_of_reach_gets_a_truthful_pv_and_a_warning(api, driver, start_sidecar):
    api.create_all(objects.zonal_nodes("ab"))
    driver.hook = replace_topology({zone: [{DRIVER_ZONE: zone}] for zone in ("nova", "b")})
    start_sidecar(driver)

    for zone, text in {
        "nova": f"--topology-value-map='{DRIVER_ZONE}:nova=a|b'",
        "b": "the selected node a-1 cannot reach",
    }.items():
        claim = claim_with_class(api, zone, "a-1", parameters={"reply": zone})
        assert affinity(wait_for_volume(api, claim)) == [{DRIVER_ZONE: [zone]}]
        assert wait_for_event(api, claim, "VolumeUnreachable", text)["type"] == "Warning"


def test_with_translation_off_terms_and_replies_are_passed_on_as_written(api, start_driver, start_sidecar):
    driver = start_driver(name=EBS)
    api.create_all(objects.zonal_nodes("ab", key=EBS_ZONE, driver=EBS))
    start_sidecar(driver, "--topology-translation=off")

    pv = wait_for_volume(api, claim_with_class(api, "plain", "b-1", EBS))
    assert (affinity(pv), pv["metadata"].get("labels")) == ([{EBS_ZONE: ["b"]}], None)
    assert requisite(api, driver, claim_with_class(api, "now", None, EBS, allowed=[{ZONE: ["a"]}])) == [{ZONE: "a"}]
    refusal(api, claim_with_class(api, "late", "a-1", EBS, allowed=[{ZONE: ["a"]}]), "translation is off")


def test_a_driver_without_topology_needs_no_nodes(api, cluster, start_driver, start_sidecar):
    driver = start_driver(topology=False)
    start_sidecar(driver)

    assert not affinity(wait_for_volume(api, claim_with_class(api, "data", "no-such-node")))
    assert not driver.calls("CreateVolume")[0].HasField("accessibility_requirements")
    eventually(lambda: any(request.resource == "persistentvolumes" for request in cluster.requests()))
    assert not {"nodes", "csinodes"} & {request.resource for request in cluster.requests()}
