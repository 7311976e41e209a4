"""The PVs here are written out as the Go sidecar writes them, and not built by the code under test."""

import uuid

import pytest

from provisioner.devcluster import objects
from provisioner.devcluster.objects import APPS, CSI, ZONE, named, storage_class
from tests.unit.diagnose.running import run, saved
from tests.unit.diagnose.scenes import EBS, EBS_ZONE, controller, expression, in_place, volume

FINALIZER = "external-provisioner.volume.kubernetes.io/finalizer"
PROVISIONED_BY = "pv.kubernetes.io/provisioned-by"
IN_TREE = "kubernetes.io/aws-ebs"
MONDAY, TUESDAY, FRIDAY = "2025-06-02T12:00:00Z", "2025-06-03T12:00:00Z", "2025-06-06T12:00:00Z"
NODES = objects.zonal_nodes("ab", 1, EBS_ZONE, EBS)
LIKE_GO = ("compare", "--driver", EBS, "--topology-translation=off")


def gp3(driver=EBS, created=MONDAY, version="1", **fields):
    return storage_class("gp3", driver, metadata={"creationTimestamp": created, "resourceVersion": version}, **fields)


def provisioned(name="data", phase="Bound", **claim_spec):
    uid = str(uuid.uuid5(uuid.NAMESPACE_URL, name))
    claim = objects.claim(name, "gp3", driver=EBS, metadata={"uid": uid}, volumeName=f"pvc-{uid}", **claim_spec)
    secret = "volume.kubernetes.io/provisioner-deletion-secret-"
    metadata = {
        "annotations": {PROVISIONED_BY: EBS, f"{secret}name": "", f"{secret}namespace": ""},
        "finalizers": [FINALIZER, "kubernetes.io/pv-protection"],
        "creationTimestamp": TUESDAY,
        "resourceVersion": "20",
    }
    attributes = {"storage.kubernetes.io/csiProvisionerIdentity": f"1748952000-8081-{EBS}"}
    spec = {
        "accessModes": claim["spec"]["accessModes"],
        "capacity": {"storage": "1Gi"},
        "claimRef": {"kind": "PersistentVolumeClaim", "namespace": APPS, "name": name, "uid": uid},
        "csi": {"driver": EBS, "volumeHandle": f"vol-{name}", "volumeAttributes": attributes},
        "nodeAffinity": {"required": in_place(EBS_ZONE, "a")},
        "persistentVolumeReclaimPolicy": "Delete",
        "storageClassName": "gp3",
        "volumeMode": "Filesystem",
    }
    return claim, named("PersistentVolume", f"pvc-{uid}", metadata=metadata, spec=spec, status={"phase": phase})


def name_of(obj):
    return obj["metadata"]["name"]


def differences(ran):
    return [(one["field"], one["theirs"], one["ours"], one["intended"]) for one in ran.json["differences"]]


def test_with_translation_off_nothing_differs(ask):
    scene = [*NODES, gp3(), *provisioned("one"), *provisioned("two"), volume("foreign", driver="other.example.com")]
    ran = ask(scene, *LIKE_GO)
    assert (ran.status, ran.json["compared"], differences(ran), ran.json["atStart"]) == (0, 2, [], [])
    assert ran.json["summary"] == "2 volumes compared, no unintended difference, and nothing would be deleted."


def test_the_tick_needs_nodes_known_topology_and_nothing_to_delete(ask):
    claim, placed = provisioned()
    unplaced = placed | {"spec": {key: value for key, value in placed["spec"].items() if key != "nodeAffinity"}}
    _, released = provisioned("old", "Released")
    scenes = [[*NODES, placed], [placed], [*NODES, unplaced], [*NODES, placed, released]]
    answers = [ask([gp3(), claim, *scene], *LIKE_GO, output="text") for scene in scenes]
    assert [(ran.status, ran.out.splitlines()[1][0]) for ran in answers] == [(0, "✓"), (0, "!"), (0, "!"), (0, "!")]


@pytest.mark.parametrize(
    ("flags", "ours", "switch"),
    [
        ([], f"eks.amazonaws.com/compute-type NotIn auto|fargate|hybrid,{ZONE}=a", "--topology-translation=off"),
        ([LIKE_GO[-1], "--topology-node-selector=!metal"], f"metal DoesNotExist,{EBS_ZONE}=a", "-node-selector"),
    ],
)
def test_our_topology_features_are_intended_and_named_with_their_flag(ask, flags, ours, switch):
    scene = [*NODES, gp3(), *provisioned()]
    ran = ask(scene, "compare", "--driver", EBS, *flags)
    assert ran.status == 0 and ("spec.nodeAffinity", f"{EBS_ZONE}=a", ours, True) in differences(ran)
    assert switch in ask(scene, "compare", "--driver", EBS, *flags, output="text").out


@pytest.mark.parametrize(
    ("flag", "field"),
    [
        ("--default-fstype=xfs", "spec.csi.fsType"),
        ("--volume-name-prefix=vol", "metadata.name"),
        ("--volume-name-uuid-length=6", "metadata.name"),
        ("--controller-publish-readonly", "spec.csi.readOnly"),
        ("--feature-gates=Topology=false", "spec.nodeAffinity"),
        ("--feature-gates=VolumeAttributesClass=false", "spec.volumeAttributesClassName"),
    ],
)
def test_a_changed_flag_is_an_unintended_difference_beside_translation(ask, flag, field):
    claim, pv = provisioned(accessModes=["ReadOnlyMany"], volumeAttributesClassName="gold")
    pv["spec"]["volumeAttributesClassName"] = "gold"
    scene = [*NODES, gp3(), claim, pv]
    assert ask(scene, "compare", "--driver", EBS).status == 0
    ran = ask(scene, "compare", "--driver", EBS, flag)
    assert ran.status == 1
    assert [one["field"] for one in ran.json["differences"] if not one["intended"]] == [field]
    assert field in ask(scene, "compare", "--driver", EBS, flag, output="text").out


def test_a_claim_that_we_would_refuse_is_a_difference(ask):
    source = {"kind": "PersistentVolumeClaim", "name": "long-gone", "namespace": "other"}
    scene = [*NODES, gp3(), *provisioned(dataSourceRef=source)]
    ran = ask(scene, *LIKE_GO)
    [(field, _, ours, intended)] = differences(ran)
    assert (ran.status, field, intended) == (1, "request", False) and "CrossNamespaceVolumeDataSource" in ours
    assert ask(scene, *LIKE_GO, "--feature-gates=CrossNamespaceVolumeDataSource=true").status == 0


def test_drift_since_provisioning_is_no_difference(ask):
    claim, pv = provisioned(size="9Gi", volumeAttributesClassName="gold")
    pv["spec"] |= {"capacity": {"storage": "5Gi"}, "persistentVolumeReclaimPolicy": "Retain", "mountOptions": ["ro"]}
    pv["metadata"]["labels"] = {"team": "shop", ZONE: "a"}
    pv["metadata"]["annotations"]["backup.example.com/last"] = FRIDAY
    ran = ask([*NODES, gp3(), claim, pv], *LIKE_GO)
    assert (ran.status, ran.json["compared"], differences(ran), len(ran.json["drift"])) == (0, 1, [], 3)


@pytest.mark.parametrize(
    ("created", "version", "replaced"),
    [(FRIDAY, "1", True), (TUESDAY, "100", True), (TUESDAY, "3", False), (MONDAY, "100", False)],
)
def test_a_class_explains_a_difference_only_if_it_is_younger_than_the_pv(ask, created, version, replaced):
    xfs = gp3(created=created, version=version, parameters={"csi.storage.k8s.io/fstype": "xfs"})
    scene = [*NODES, xfs, *provisioned()]
    assert ask(scene, *LIKE_GO).status == (0 if replaced else 1)
    assert ask(scene, *LIKE_GO, "--volume-name-prefix=vol").status == 1


def test_the_spelling_of_an_affinity_does_not_matter(ask):
    claim, pv = provisioned()
    pv["spec"]["nodeAffinity"] = {"required": in_place(EBS_ZONE, "b", "a")}
    assert differences(ask([*NODES, gp3(), claim, pv], *LIKE_GO)) == []


def test_an_in_tree_pv_is_compared_in_its_stored_form(ask):
    claim, pv = provisioned()
    places = {ZONE: "us-east-1a", "topology.kubernetes.io/region": "us-east-1"}
    term = {"matchExpressions": [expression(key, value) for key, value in places.items()]}
    del pv["spec"]["csi"]
    pv["spec"]["awsElasticBlockStore"] = {"volumeID": "vol-1", "partition": 2}
    pv["spec"]["nodeAffinity"] = {"required": {"nodeSelectorTerms": [term]}}
    pv["metadata"]["labels"] = places
    pv["metadata"]["annotations"][PROVISIONED_BY] = IN_TREE
    ran = ask([gp3(IN_TREE), claim, pv], *LIKE_GO)
    assert (ran.json["compared"], differences(ran)) == (1, [])
    ran = ask([gp3(IN_TREE), claim, pv], *LIKE_GO, "--default-fstype=xfs")
    assert differences(ran) == [("spec.awsElasticBlockStore.fsType", None, "xfs", False)]


def test_a_former_disk_of_a_claim_that_exists_is_not_said_to_have_lost_its_claim(ask):
    claim, former = provisioned("data")
    former["spec"]["claimRef"]["uid"] = "another"
    [group] = ask([gp3(), claim, former], *LIKE_GO).json["notCompared"]
    assert group["reason"] == "It no longer belongs to the claim that it names."


def test_it_says_what_it_could_not_compare_and_gives_no_tick_without_evidence(ask):
    _, orphan = provisioned("orphan")
    reusing, reused = provisioned("reused")
    reused["metadata"]["name"] = f"pvc-{uuid.UUID(int=2**127)}"
    classless, of_classless = provisioned("classless", storageClassName="gone")
    scene = [gp3(), orphan, reusing, reused, classless, of_classless, volume("by-hand", driver=EBS)]
    ran = ask(scene, *LIKE_GO)
    reasons = {name: group["reason"] for group in ran.json["notCompared"] for name in group["volumes"]}
    assert ran.json["compared"] == 0
    assert "claim is gone" in reasons[name_of(orphan)] and "reused" in reasons[name_of(reused)]
    assert "class gone" in reasons[name_of(of_classless)] and "by hand" in reasons["by-hand"]
    assert "! No volume could be compared" in ask(scene, *LIKE_GO, output="text").out


def test_it_lists_what_a_sidecar_would_do_at_its_start(ask):
    released, attached, shared, retained = (provisioned(name, "Released")[1] for name in "wxyz")
    retained["spec"]["persistentVolumeReclaimPolicy"] = "Retain"
    claim, unprotected = provisioned("old")
    unprotected["metadata"]["finalizers"] = []
    shared["spec"]["csi"]["volumeHandle"] = "vol-old"
    attachment = {"attacher": EBS, "nodeName": "a-1", "source": {"persistentVolumeName": name_of(attached)}}
    waiting = [
        objects.claim("ready", "gp3", driver=EBS, node="a-1"),
        objects.claim("no-pod-yet", "gp3", driver=EBS),
        objects.claim("lost-node", "gp3", driver=EBS, node="gone"),
    ]
    scene = [*NODES, gp3(), released, attached, shared, retained, claim, unprotected, *waiting]
    ran = ask([*scene, named("VolumeAttachment", "va", spec=attachment)], *LIKE_GO)
    assert {(one["action"], one["object"]) for one in ran.json["atStart"]} == {
        ("create", "pvc/apps/ready"),
        ("delete", f"pv/{name_of(released)}"),
        ("addFinalizer", f"pv/{name_of(unprotected)}"),
        ("removeFinalizer", f"pv/{name_of(retained)}"),
    }
    held_back = {one["object"] for one in ran.json["heldBack"]}
    assert held_back == {"pvc/apps/lost-node", f"pv/{name_of(attached)}", f"pv/{name_of(shared)}"}
    assert ran.status == 0 and "1 volume would be deleted" in ran.json["summary"]


def test_flags_come_from_the_workload_and_the_command_line_wins(tmp_path):
    idle = storage_class("files", "files.example.com")
    file = saved(tmp_path, [*NODES, gp3(), idle, *provisioned(), controller("--default-fstype=xfs")])
    for operands in (["-n", CSI, "deployment/controller"], []):
        ran = run("compare", *operands, "-f", file, "-o", "json")
        assert (ran.status, ran.json["driver"], ran.json["sidecar"]) == (1, EBS, "deployment/controller")
        assert run("compare", *operands, "-f", file, "--default-fstype=").status == 0


@pytest.mark.parametrize(
    ("more", "args", "words"),
    [
        ([], ["--driver=ebs"], f"The drivers are {EBS}"),
        ([], [], "No sidecar was found"),
        ([controller(), controller(name="other")], [], "-n csi deployment/other"),
        ([controller("--nope")], [], "would not start"),
    ],
)
def test_what_cannot_be_compared_at_all_is_an_error(ask, more, args, words):
    ran = ask([gp3(), *provisioned(), *more], "compare", *args)
    assert ran.status == 2 and words in ran.err


HOST, RACK, OTHER = "kubernetes.io/hostname", "example.com/rack", "disk.example.com"


def served(*segments, allowed=(), driver=OTHER, node=None):
    """A class, a claim and a PV of any driver, which put the volume in these segments."""
    claim, pv = provisioned(node=node)
    pv["spec"]["csi"]["driver"] = pv["metadata"]["annotations"][PROVISIONED_BY] = driver
    terms = [{"matchExpressions": [expression(key, value) for key, value in place.items()]} for place in segments]
    pv["spec"]["nodeAffinity"] = {"required": {"nodeSelectorTerms": terms}}
    return [gp3(driver, immediate=not node, allowed=allowed), claim, pv]


def nodes_with(*segments, driver=OTHER, **labels):
    made = (objects.node(f"n{number}", place | labels, list(place), driver) for number, place in enumerate(segments))
    return [obj for pair in made for obj in pair]


def unintended(ran):
    assert ran.json["compared"] == 1
    found = [one for one in ran.json["differences"] if not one["intended"]]
    assert ran.status == bool(found)
    return found


def test_a_pv_that_would_admit_another_node_is_intended_only_by_the_operators_flag(ask):
    scene = [*NODES, *objects.node("starting", {ZONE: "a"}, None), gp3(), *provisioned()]
    scene[len(NODES)]["metadata"]["creationTimestamp"] = "2999-01-01T00:00:00Z"
    [difference] = unintended(ask(scene, "compare", "--driver", EBS))
    assert difference["field"] == "spec.nodeAffinity" and "also admit node starting" in difference["reason"]
    assert not unintended(ask(scene, "compare", "--driver", EBS, f"--topology-key-map={EBS_ZONE}={ZONE}"))


def test_a_pv_that_would_shut_out_a_node_is_unintended(ask):
    auto = objects.node("auto", {ZONE: "a", EBS_ZONE: "a", "eks.amazonaws.com/compute-type": "auto"}, None)
    [difference] = unintended(ask([*NODES, *auto, gp3(), *provisioned()], "compare", "--driver", EBS))
    assert "shut out node auto" in difference["reason"]


@pytest.mark.parametrize("node", [None, "n0", "gone"])
@pytest.mark.parametrize(
    ("nodes", "differs"),
    [
        pytest.param([{ZONE: "a", HOST: "n0"}], True, id="the only node will be replaced"),
        pytest.param([{ZONE: "a", "example.com/id": "i-1"}], True, id="the driver's own key holds the node's id"),
        pytest.param([{ZONE: "a", RACK: "1"}, {ZONE: "a", RACK: "2"}], True, id="the zone has another rack"),
        pytest.param([{ZONE: "a", "example.com/region": "r"}] * 2, False, id="the other key divides nothing"),
        pytest.param([{ZONE: "a"}] * 2, False, id="there is no other key"),
    ],
)
def test_a_pv_that_repeats_its_class_differs_if_our_first_choice_would_tie_it_down(ask, nodes, differs, node):
    scene = [*nodes_with(*nodes), *served({ZONE: "a"}, allowed=[{ZONE: ["a"]}], node=node)]
    assert bool(unintended(ask(scene, "compare", "--driver", OTHER))) == differs
    assert not unintended(ask(scene, "compare", "--driver", OTHER, "--topology-translation=off"))


def test_a_driver_that_echoes_keeps_its_zones_but_not_a_label_that_it_is_no_longer_told(ask):
    nodes = nodes_with({ZONE: "a", HOST: "n0"}, {ZONE: "b", HOST: "n1"}, pool="x")
    zones = served({ZONE: "a"}, {ZONE: "b"}, allowed=[{ZONE: ["a", "b"]}])
    assert not unintended(ask([*nodes, *zones], "compare", "--driver", OTHER))
    pools = served({"pool": "x"}, {"pool": "y"}, allowed=[{"pool": ["x", "y"]}])
    [difference] = unintended(ask([*nodes, *pools], "compare", "--driver", OTHER))
    assert difference["theirs"] == "pool=x or pool=y" and f"{HOST}=n0" in difference["ours"]


def test_a_pv_would_gain_nodes_if_the_driver_is_no_longer_told_a_label_of_the_class(ask):
    nodes = [*nodes_with({ZONE: "a"}, pool="x"), *objects.node("other", {ZONE: "a"}, [ZONE], OTHER)]
    scene = [*nodes, *served({ZONE: "a", "pool": "x"}, allowed=[{ZONE: ["a"], "pool": ["x"]}])]
    [difference] = unintended(ask(scene, "compare", "--driver", OTHER))
    assert difference["ours"] == f"{ZONE}=a"


@pytest.mark.parametrize("node", [None, "gone"])
def test_a_place_for_which_we_would_not_ask_is_a_difference(ask, node):
    allowed = [{ZONE: ["b"], "pool": ["x"]}, {ZONE: ["a"]}]
    scene = [*nodes_with({ZONE: "a"}), *served({ZONE: "b", "pool": "x"}, allowed=allowed, node=node)]
    [difference] = unintended(ask(scene, "compare", "--driver", OTHER))
    assert difference["ours"] == f"{ZONE}=a"


@pytest.mark.parametrize("class_created", [MONDAY, FRIDAY])
def test_a_class_that_matches_no_node_was_served_and_would_be_refused(ask, class_created):
    fast, claim, pv = served({ZONE: "a"}, allowed=[{"example.com/array": ["7"]}])
    fast["metadata"]["creationTimestamp"] = class_created
    scene = [*nodes_with({ZONE: "a"}), fast, claim, pv]
    [difference] = unintended(ask(scene, "compare", "--driver", OTHER))
    assert difference["field"] == "request" and "none of the 1 nodes" in difference["ours"]
    assert not unintended(ask(scene, "compare", "--driver", OTHER, "--topology-translation=off"))


def test_a_refusal_that_the_node_selector_asks_for_is_intended(ask):
    scene = [*nodes_with({ZONE: "a"}, metal=""), *served({ZONE: "a"}, node="n0")]
    ran = ask(scene, "compare", "--driver", OTHER, "--topology-node-selector=!metal")
    assert not unintended(ran) and "request" in [field for field, *_ in differences(ran)]
