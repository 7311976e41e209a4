from pathlib import Path

import pytest

from provisioner.devcluster import objects, permissions
from provisioner.devcluster.objects import APPS, CSI, DRIVER_ZONE, HOSTNAME, ZONE, named, node, storage_class
from provisioner.kube.api.types import Reference
from provisioner.sidecar.journal import format as journal
from provisioner.volumes.volume_request import VolumeRequest
from tests.unit.diagnose.running import run, saved
from tests.unit.diagnose.scenes import EBS, EBS_ZONE, NOW, bound, controller, deployment, in_place, volume

ACCOUNT = f"system:serviceaccount:{CSI}:provisioner"
ON_EBS = [
    *objects.zonal_nodes("ab", 2, EBS_ZONE, EBS),
    storage_class("gp3", EBS),
    *bound("data", in_place(ZONE, "a"), driver=EBS),
]
AUTOSCALER = deployment("cluster-autoscaler", 1)


def findings(ran):
    return [(one["check"], one["severity"], one["objects"]) for one in ran.json["findings"]]


def test_a_sound_cluster_has_no_finding_and_shows_what_is_translated(ask):
    scene = [*ON_EBS, controller("--leader-election", "-v=2"), *permissions.stock(ACCOUNT)]
    ran = ask(scene, "doctor")
    assert (ran.status, findings(ran)) == (0, [])
    assert [(one["argsOk"], one["permissionsOk"]) for one in ran.json["sidecars"]] == [(True, True)]
    [key] = ran.json["drivers"][0]["keys"]
    assert (key["key"], key["label"], [one["writtenAs"] for one in key["values"]]) == (EBS_ZONE, ZONE, [["a"], ["b"]])
    assert f"{EBS_ZONE} is written as {ZONE}" in ask(scene, "doctor", output="text").out


def test_a_swap_gets_its_tick_only_if_all_of_it_could_be_checked(ask):
    known = controller("--leader-election")
    unversioned = controller("--leader-election")
    unversioned["spec"]["template"]["spec"]["containers"][1]["image"] = "registry.example/csi-provisioner:latest"
    from_a_map = controller("--timeout=$(T)", env=[{"name": "T", "valueFrom": {"configMapKeyRef": {"key": "t"}}}])
    rest = [*ON_EBS, objects.pod("idle"), *permissions.stock(ACCOUNT)]
    scenes = ([one, *rest] for one in (known, unversioned, from_a_map))
    assert [ask(scene, "doctor", output="text").out.splitlines()[1][0] for scene in scenes] == ["✓", "!", "!"]


def test_our_own_manifests_pass():
    ran = run("doctor", "-f", Path(__file__).parents[4] / "deploy/base", "-o", "json")
    assert (findings(ran), ran.json["sidecars"][0]["permissionsOk"]) == ([], True)


def test_every_bad_argument_is_named_and_the_others_still_count(ask):
    bad = controller("--timeout", "60", "--enable-leader-election", "--topology-translation=off")
    ran = ask([*ON_EBS, bad], "doctor")
    first, second = (one["message"] for one in ran.json["findings"])
    assert ran.status == 1 and "--timeout" in first and "--enable-leader-election" in second
    assert ran.json["drivers"][0]["keys"][0]["label"] == ""
    assert ran.json["sidecars"][0]["permissionsOk"] is None and "not checked" in ran.json["notes"][0]


def test_variables_are_expanded_as_the_kubelet_does(ask):
    env = [
        {"name": "ADDRESS", "value": "/csi/csi.sock"},
        {"name": "NS", "valueFrom": {"fieldRef": {"fieldPath": "metadata.namespace"}}},
        {"name": "T", "valueFrom": {"configMapKeyRef": {"name": "c", "key": "t"}}},
    ]
    ran = ask(
        [controller("--csi-address=$(ADDRESS)", "--leader-election-namespace=$(NS)", "--timeout", "$(T)", env=env)],
        "doctor",
    )
    assert ran.status == 0 and "--timeout $(T)" in ran.json["notes"][0]
    assert ran.json["sidecars"][0]["args"] == ["--csi-address=/csi/csi.sock", "--leader-election-namespace=csi"]
    assert ask([controller("--timeout=$(UNSET)")], "doctor").status == 1
    assert "NODE_NAME" in ask([controller("--node-deployment")], "doctor").json["findings"][0]["message"]


SECRET = {"csi.storage.k8s.io/provisioner-secret-name": "s", "csi.storage.k8s.io/provisioner-secret-namespace": "vault"}


@pytest.mark.parametrize(
    ("withheld", "args", "more", "severities"),
    [
        (("persistentvolumes", "patch"), [], [], ["problem"]),
        (("csinodes", "watch"), [], [], ["problem"]),
        (("csinodes", "watch"), ["--feature-gates=Topology=false"], [], []),
        (("volumeattachments", "list"), [], [], ["problem"]),
        (("volumeattachments", "list"), [], [named("CSIDriver", EBS, spec={"attachRequired": False})], []),
        (("leases", "create"), [], [], ["warning"]),
        (("leases", "create"), ["--leader-election"], [], ["problem", "warning"]),
        (("leases", "create"), ["--journal=required"], [], ["problem"]),
        (("secrets", "get"), [], [], []),
        (("secrets", "get"), [], [storage_class("locked", EBS, parameters=SECRET)], ["problem"]),
        (("volumesnapshots", "get"), [], [], ["warning"]),
        (("volumesnapshots", "update"), [], [], ["warning"]),
        (("volumesnapshots", "list"), [], [], ["warning"]),
        (("storageclasses", "get"), [], [], ["warning"]),
        (("csistoragecapacities", "create"), [], [], []),
        (("csistoragecapacities", "create"), ["--enable-capacity"], [], ["problem"]),
        (("replicasets", "get"), ["--enable-capacity"], [], []),
        (("replicasets", "get"), ["--enable-capacity", "--capacity-ownerref-level=2"], [], ["problem"]),
    ],
)
def test_a_permission_is_asked_for_only_where_it_is_needed(ask, withheld, args, more, severities):
    env = [{"name": name, "value": "x"} for name in ("NAMESPACE", "POD_NAME")]
    ran = ask([*ON_EBS, *more, controller(*args, env=env), *permissions.stock(ACCOUNT, [withheld])], "doctor")
    assert [one["severity"] for one in ran.json["findings"]] == severities
    assert all(f"may not {withheld[1]} {withheld[0]}" in one["message"] for one in ran.json["findings"])
    assert ran.status == ("problem" in severities)


def test_a_chart_that_leaves_snapshots_out_is_not_asked_for_them(ask):
    withheld = [(kind, verb) for kind in ("volumesnapshots", "volumesnapshotcontents") for verb in ("get", "update")]
    workload, roles = controller(), permissions.stock(ACCOUNT, withheld)
    assert findings(ask([*ON_EBS, workload, *roles], "doctor")) == []
    workload["spec"]["template"]["spec"]["containers"].append({"name": "snap", "image": "csi-snapshotter:v8"})
    assert len(findings(ask([*ON_EBS, workload, *roles], "doctor"))) == 3
    assert "! permissions of" in ask([*ON_EBS, workload, *roles], "doctor", output="text").out


@pytest.mark.parametrize("words", ["deployment/good", "deploy good", "deployments.apps/good", "good"])
def test_a_named_deployment_is_checked_alone(tmp_path, words):
    file = saved(tmp_path, [controller(name="good"), controller("--nope", name="bad")])
    assert run("doctor", *words.split(), "-f", file).status == 0
    assert run("doctor", "-f", file).status == 1


def test_all_nodes_in_the_way_of_translation_are_listed(ask):
    odd = [*node("no-driver", {ZONE: "a"}, None), *node("mislabelled", {ZONE: "c", EBS_ZONE: "a"}, [EBS_ZONE], EBS)]
    ran = ask([*ON_EBS, *odd], "doctor")
    assert "translation" not in [check for check, *_ in findings(ran)]
    mapped = ask([*ON_EBS, *odd], "doctor", f"--topology-key-map={EBS_ZONE}={ZONE}")
    assert findings(mapped)[0][:2] == ("translation", "problem") and "node/mislabelled" in findings(mapped)[0][2]
    assert [one["writtenAs"] for one in ran.json["drivers"][0]["keys"][0]["values"]] == [[], ["b"]]
    assert ran.json["drivers"][0]["nodesWithoutDriver"] == ["no-driver"]
    assert "mislabelled, no-driver" in ask([*ON_EBS, *odd], "doctor", output="text").out


def test_a_key_without_a_preset_gets_a_hint_and_the_flag_maps_it(ask):
    flag, scene = f"--topology-key-map={DRIVER_ZONE}={ZONE}", objects.zonal_nodes("ab")
    assert flag in ask(scene, "doctor", output="text").out
    assert ask(scene, "doctor", flag).json["drivers"][0]["keys"][0]["label"] == ZONE


def test_a_vendor_key_is_mentioned_only_to_an_autoscaler_and_if_a_standard_label_could_replace_it(ask):
    rack = "topology.example.com/rack"
    nodes = [
        obj
        for name, zone in (("1", "a"), ("2", "b"))
        for obj in node(f"n{name}", {ZONE: zone, DRIVER_ZONE: zone, rack: f"rack-{name}"}, [DRIVER_ZONE, rack])
    ]
    scene = [*nodes, volume("zonal", in_place(DRIVER_ZONE, "a")), volume("rack", in_place(rack, "rack-1"))]
    assert findings(ask([*scene, AUTOSCALER], "doctor")) == [("volume-vendor-key", "warning", ["pv/zonal"])]
    assert findings(ask(scene, "doctor")) == []


def test_a_vendor_key_that_autoscalers_know_is_no_finding(ask):
    assert findings(ask([*ON_EBS, AUTOSCALER, volume("x", in_place(EBS_ZONE, "a"), driver=EBS)], "doctor")) == []


def page(age, text=None):
    order = VolumeRequest("pvc-1", Reference(namespace=APPS, name="new", uid="1"), "gp3", "", EBS, "Delete", 1, (), ())
    entry = text or journal.encode(journal.Record(order, None, NOW - age))[0]
    return named(
        "Lease", "page", CSI, metadata={"labels": journal.page_labels(EBS), "annotations": {journal.ENTRY + "1": entry}}
    )


WAITING = objects.claim("new", "gp3", metadata={"uid": "1"})
AUDITED = {
    "class in no zone": ([storage_class("x", EBS, allowed=[{ZONE: ["z"]}])], "class", "problem", "storageclass/x"),
    "Immediate class in no zone": (
        [storage_class("x", EBS, immediate=True, allowed=[{EBS_ZONE: ["z"]}])],
        "class",
        "problem",
        "storageclass/x",
    ),
    "class of no driver": ([storage_class("x", "typo")], "class", "problem", "storageclass/x"),
    "class with a bad parameter": (
        [storage_class("x", EBS, parameters={"csi.storage.k8s.io/x": "1"})],
        "class",
        "problem",
        "storageclass/x",
    ),
    "PV in no zone": ([volume("x", in_place(ZONE, "z"))], "volume-unreachable", "problem", "pv/x"),
    "PV labelled with no zone": ([volume("x", labels={ZONE: "z"})], "volume-unreachable", "problem", "pv/x"),
    "PV of a dead host": ([volume("x", in_place(HOSTNAME, "gone"))], "volume-outlived-node", "problem", "pv/x"),
    "PV of a dead node": (
        [volume("x", in_place("topology.topolvm.io/node", "gone"))],
        "volume-outlived-node",
        "problem",
        "pv/x",
    ),
    "node without its label": (node("x", {}, [EBS_ZONE], EBS), "nodes", "problem", "node/x"),
    "node with other keys": (node("x", {}, [HOSTNAME], EBS), "nodes", "warning", "node/x"),
    "old entry": ([page(3600), WAITING], "journal", "problem", "lease/page"),
    "entry without its claim": ([page(0)], "journal", "problem", "lease/page"),
    "entry in flight": ([page(-3600), WAITING], "journal", "warning", "lease/page"),
    "damaged entry": ([page(0, "{")], "journal", "problem", "lease/page"),
}


@pytest.mark.parametrize(("more", "check", "severity", "name"), AUDITED.values(), ids=AUDITED)
def test_the_audit_lists_what_is_wrong_and_nothing_else(ask, more, check, severity, name):
    ran = ask([*ON_EBS, *more], "doctor")
    assert findings(ran) == [(check, severity, [name])]
    assert ran.status == (severity == "problem")
    assert name in ask([*ON_EBS, *more], "doctor", output="text").out


@pytest.mark.parametrize("policy", ["Delete", "Retain"])
def test_giving_up_an_entry_whose_pv_exists_begins_with_retain(ask, policy):
    released = volume("pvc-1", driver=EBS, phase="Released", persistentVolumeReclaimPolicy=policy)
    found = ask([*ON_EBS, page(3600), released], "doctor").json["findings"]
    [remedy] = [one["wayOut"] for one in found if one["check"] == "journal"]
    assert ("kubectl patch pv pvc-1" in remedy.partition("To give up")[0]) == (policy == "Delete")
