import itertools
import random

import pytest

from provisioner.devcluster import objects
from provisioner.devcluster.objects import APPS, DRIVER, DRIVER_ZONE, HOSTNAME, ZONE, apart, claim, named, node, pod
from provisioner.diagnose.scheduler.conflict import smallest_conflict
from tests.unit.diagnose.running import run, saved
from tests.unit.diagnose.scenes import (
    BETA_ZONE,
    EBS,
    EBS_ZONE,
    PREFERRED,
    REQUIRED,
    bound,
    capacity,
    expression,
    in_place,
    term,
    volume,
)

ZONES = objects.zonal_nodes("abc")
BARE = node("bare", {DRIVER_ZONE: "x"}, [DRIVER_ZONE])
DB = {"app": "db"}
CLASS = objects.storage_class("fast")
NEW = [CLASS, claim("data", "fast")]
EVERY = ["a-1", "b-1", "c-1"]


def near(*terms):
    return {"podAffinity": {REQUIRED: list(terms)}}


def far(*terms):
    return {"podAntiAffinity": {REQUIRED: list(terms)}}


def db(name="db", on="a-1", **fields):
    return pod(name, labels=DB, nodeName=on, **fields)


def spread(**fields):
    return [{"maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule", **term(DB), **fields}]


def tainted(effect):
    return node("t", {}, [], taints=[{"key": "gpu", "value": "yes", "effect": effect}])


BLUE = [named("Namespace", "blue", metadata={"labels": {"team": "x"}}), db(namespace="blue")]
COUNTING = [named("CSIDriver", DRIVER, spec={"storageCapacity": True}), *NEW]
LOCAL = [
    objects.storage_class("local", "kubernetes.io/no-provisioner"),
    claim("data", "local"),
    *(volume(f"v{n}", in_place(HOSTNAME, on), storageClassName="local") for n, on in enumerate(["a-1", "b-1", "b-1"])),
]
# Other objects, the pod's fields, its feasible nodes, and the rules that exclude the rest.
CASES = {
    "no rule": ([], {}, EVERY, []),
    "nodeName": ([], {"nodeName": "b-1"}, ["b-1"], ["nodeName"]),
    "nodeName of no node": ([], {"nodeName": "gone"}, [], ["nodeName"]),
    "nodeName passes a NoSchedule taint": (tainted("NoSchedule"), {"nodeName": "t"}, ["t"], ["nodeName"]),
    "nodeName meets a NoExecute taint": (tainted("NoExecute"), {"nodeName": "t"}, [], ["nodeName", "taint"]),
    "nodeName with a waiting claim": (NEW, {"nodeName": "a-1", "claims": ["data"]}, [], ["nodeName", "claim"]),
    "nodeSelector": ([], {"nodeSelector": {ZONE: "b"}}, ["b-1"], ["nodeSelector"]),
    "node affinity": (
        [],
        {"affinity": {"nodeAffinity": {REQUIRED: in_place(ZONE, "a", "c")}}},
        ["a-1", "c-1"],
        ["nodeAffinity"],
    ),
    "taint": (tainted("NoSchedule"), {}, EVERY, ["taint"]),
    "toleration": (tainted("NoSchedule"), {"tolerations": [{"key": "gpu", "value": "yes"}]}, [*EVERY, "t"], []),
    "cordon": (node("off", {}, [], unschedulable=True), {}, EVERY, ["cordon"]),
    "PV affinity": (bound("data", in_place(ZONE, "c")), {"claims": ["data"]}, ["c-1"], ["volumeAffinity"]),
    "PV zone labels": (
        [*BARE, *bound("data", labels={BETA_ZONE: "a__b"})],
        {"claims": ["data"]},
        ["a-1", "b-1", "bare"],
        ["volumeZone"],
    ),
    "allowedTopologies": (
        [objects.storage_class("fast", allowed=[{ZONE: ["b"]}]), NEW[1]],
        {"claims": ["data"]},
        ["b-1"],
        ["allowedTopologies"],
    ),
    "no driver for a new volume": ([*node("new", {}, None), *NEW], {"claims": ["data"]}, EVERY, ["driver"]),
    "no driver for a bound volume": (
        [*node("new", {}, [], "other"), *bound("data")],
        {"claims": ["data"]},
        EVERY,
        ["driver"],
    ),
    "no label for the driver's key": (
        [*node("new", {}, [DRIVER_ZONE]), *NEW],
        {"claims": ["data"]},
        EVERY,
        ["driverTopology"],
    ),
    "not a CSI class": (
        [*node("new", {}, None), objects.storage_class("fast", "example.com/nfs"), NEW[1]],
        {"claims": ["data"]},
        [*EVERY, "new"],
        [],
    ),
    "capacity": (
        [*COUNTING, capacity("x", "fast", {ZONE: "a"}, "500Mi"), capacity("y", "fast", {ZONE: "b"}, "1Gi")],
        {"claims": ["data"]},
        ["b-1"],
        ["capacity"],
    ),
    "maximumVolumeSize": (
        [*COUNTING, capacity("x", "fast", {}, "1Ti", maximumVolumeSize="1Mi")],
        {"claims": ["data"]},
        [],
        ["capacity"],
    ),
    "selected node": ([CLASS, claim("data", "fast", node="c-1")], {"claims": ["data"]}, ["c-1"], ["selectedNode"]),
    "free PVs": (LOCAL, {"claims": ["data"]}, ["a-1", "b-1"], ["staticVolume"]),
    "two claims need two PVs": (
        [*LOCAL, claim("more", "local")],
        {"claims": ["data", "more"]},
        ["b-1"],
        ["staticVolume"] * 2,
    ),
    "missing claim": ([], {"claims": ["data"]}, [], ["claim"]),
    "refused claim": (
        [objects.storage_class("fast", parameters={"csi.storage.k8s.io/x": "1"}), NEW[1]],
        {"claims": ["data"]},
        [],
        ["request"],
    ),
    "ReadWriteOncePod": (
        [*bound("data", accessModes=["ReadWriteOncePod"]), db(claims=["data"])],
        {"claims": ["data"]},
        [],
        ["claim"],
    ),
    "ephemeral volume": (
        [objects.storage_class("fast", allowed=[{ZONE: ["b"]}])],
        {"volumes": [{"name": "tmp", "ephemeral": {"volumeClaimTemplate": {"spec": NEW[1]["spec"]}}}]},
        ["b-1"],
        ["allowedTopologies"],
    ),
    "an ephemeral volume's name is taken": (
        [CLASS, claim("it-tmp", "fast", metadata={"uid": "1"})],
        {"volumes": [{"name": "tmp", "ephemeral": {"volumeClaimTemplate": {"spec": NEW[1]["spec"]}}}]},
        [],
        ["claim"],
    ),
    "spread": (
        [db(), *BARE],
        {"labels": DB, "topologySpreadConstraints": spread()},
        ["b-1", "c-1"],
        ["topologySpread"],
    ),
    "minDomains": (
        [db(f"db-{n}", n) for n in EVERY],
        {"labels": DB, "topologySpreadConstraints": spread(minDomains=4)},
        [],
        ["topologySpread"],
    ),
    "affinity": ([db(), *BARE], {"affinity": near(term(DB))}, ["a-1"], ["podAffinity"]),
    "affinity with nobody": ([], {"affinity": near(term(DB))}, [], ["podAffinity"]),
    "first of its group": (BARE, {"labels": DB, "affinity": near(term(DB))}, EVERY, ["podAffinity"]),
    "second of its group": ([db()], {"labels": DB, "affinity": near(term(DB))}, ["a-1"], ["podAffinity"]),
    "anti-affinity spares nodes without the key": (
        [db(), *BARE],
        {"affinity": apart(DB)},
        ["b-1", "bare", "c-1"],
        ["podAntiAffinity"],
    ),
    "any key": ([db()], {"affinity": apart(DB, DRIVER_ZONE)}, ["b-1", "c-1"], ["podAntiAffinity"]),
    "another namespace does not count": (BLUE, {"affinity": apart(DB)}, EVERY, []),
    "namespaces": (BLUE, {"affinity": far(term(DB, namespaces=["blue"]))}, ["b-1", "c-1"], ["podAntiAffinity"]),
    "namespaceSelector": (
        BLUE,
        {"affinity": near(term(DB, namespaceSelector={"matchLabels": {"team": "x"}}))},
        ["a-1"],
        ["podAffinity"],
    ),
    "symmetry": (
        [db(affinity=apart({"app": "web"}))],
        {"labels": {"app": "web"}},
        ["b-1", "c-1"],
        ["existingAntiAffinity"],
    ),
    "an ended pod does not count": ([db() | {"status": {"phase": "Succeeded"}}], {"affinity": apart(DB)}, EVERY, []),
    "a terminating pod counts for affinity, not for spread": (
        [db() | {"metadata": {"name": "db", "labels": DB, "deletionTimestamp": "2025-01-01T00:00:00Z"}}],
        {"labels": DB, "affinity": near(term(DB)), "topologySpreadConstraints": spread()},
        ["a-1"],
        ["podAffinity"],
    ),
}


@pytest.mark.parametrize(("others", "fields", "feasible", "rules"), CASES.values(), ids=CASES)
def test_each_rule_excludes_its_nodes_and_is_named(ask, others, fields, feasible, rules):
    scene = [*ZONES, *others, pod("it", **fields)]
    ran = ask(scene, "explain", "pod/it")
    assert ran.json["feasibleNodes"] == feasible
    assert [rule["rule"] for rule in ran.json["rules"]] == rules
    assert ran.status == ask(scene, "explain", "pod/it", output="text").status == (0 if feasible else 1)
    assert bool(ran.json["conflict"]) != bool(feasible)


CONFLICT = [
    *objects.zonal_nodes("abc", 2),
    *node("c-3", {ZONE: "c", DRIVER_ZONE: "c"}, [DRIVER_ZONE], unschedulable=True),
    *bound("data", in_place(ZONE, "a")),
    pod("web-1", labels=DB, nodeName="a-1"),
    pod("web-2", labels=DB, nodeName="b-1"),
    pod("it", ["data"], affinity=apart(DB)),
]


def test_the_conflict_names_only_the_rules_and_pods_that_matter(ask):
    said = ask(CONFLICT, "explain", "pod/it").json
    assert (
        said["summary"] == "No node can take it: its volume is in zone a; anti-affinity with pod web-1 excludes zone a."
    )
    assert [cause["rule"] for cause in said["conflict"]] == ["volumeAffinity", "podAntiAffinity"]
    assert len(said["rules"]) == 3


def test_the_table_has_nodes_by_zone_against_rules_and_says_what_is_not_judged(ask):
    out = ask(CONFLICT, "explain", "pod/it", output="text").out
    rows = [" ".join(line.split()) for line in out.splitlines()]
    start = rows.index("Zone Nodes 1 volume 2 cordon 3 anti-aff.")
    assert rows[start + 1 : start + 5] == [
        "a ✗ a-1, a-2 · · ✗",
        "b ✗ b-1, b-2 ✗ · ✗",
        "c ✗ c-1, c-2 ✗ · ·",
        "✗ c-3 ✗ ✗ ·",
    ]
    assert "Not judged: CPU, memory" in out


def test_many_nodes_fit_a_screen_and_wide_lists_them_all(ask):
    scene = [*objects.zonal_nodes([f"z{n}" for n in range(30)], 20), pod("it", nodeSelector={ZONE: "z29"})]
    short = ask(scene, "explain", "pod/it", output="text").out
    assert len(short.splitlines()) < 30 and "z29-1" in short and "360 more nodes" in short
    assert "z7-19" in ask(scene, "explain", "pod/it", output="wide").out


@pytest.mark.parametrize("seed", range(40))
def test_no_smaller_set_of_rules_excludes_every_node(seed):
    chance = random.Random(seed)
    masks = [sum(1 << n for n in chance.sample(range(9), chance.randint(1, 4))) for _ in range(chance.randint(1, 14))]

    def covers(numbers):
        return all(any(mask >> n & 1 for n in numbers) for mask in masks)

    found = smallest_conflict(masks)
    assert covers(found)
    assert not any(map(covers, itertools.combinations(range(9), len(found) - 1)))


@pytest.mark.parametrize(
    ("others", "fields", "order"),
    [
        (
            [],
            {
                "affinity": {
                    "nodeAffinity": {
                        PREFERRED: [
                            {"weight": w, "preference": {"matchExpressions": [expression(ZONE, z)]}}
                            for w, z in ((9, "c"), (3, "b"))
                        ]
                    }
                }
            },
            ["c-1", "b-1", "a-1"],
        ),
        (
            [db(on="b-1")],
            {"affinity": {"podAffinity": {PREFERRED: [{"weight": 5, "podAffinityTerm": term(DB)}]}}},
            ["b-1", "a-1", "c-1"],
        ),
        (
            [db()],
            {"affinity": {"podAntiAffinity": {PREFERRED: [{"weight": 5, "podAffinityTerm": term(DB)}]}}},
            ["b-1", "c-1", "a-1"],
        ),
        (
            [db(affinity={"podAntiAffinity": {PREFERRED: [{"weight": 5, "podAffinityTerm": term(DB)}]}})],
            {"labels": DB},
            ["b-1", "c-1", "a-1"],
        ),
        (
            [db(), db("db2"), db("db3", "b-1")],
            {"topologySpreadConstraints": spread(whenUnsatisfiable="ScheduleAnyway")},
            ["c-1", "b-1", "a-1"],
        ),
        (node("a-0", {}, [], taints=[{"key": "k", "effect": "PreferNoSchedule"}]), {}, [*EVERY, "a-0"]),
    ],
)
def test_preferred_terms_rank_nodes_and_exclude_none(ask, others, fields, order):
    said = ask([*ZONES, *others, pod("it", **fields)], "explain", "pod/it").json
    assert [rank["node"] for rank in said["ranking"]] == order
    assert said["feasibleNodes"] == sorted(order)


def test_an_in_tree_volume_is_judged_by_the_drivers_key_on_a_migrated_node(ask):
    machine, registered = node("a-1", {EBS_ZONE: "a"}, [EBS_ZONE], EBS)
    rest = [
        *bound("data", in_place(BETA_ZONE, "a"), driver=None, awsElasticBlockStore={"volumeID": "vol-1"}),
        pod("it", ["data"]),
    ]
    assert ask([machine, registered, *rest], "explain", "pod/it").json["feasibleNodes"] == []
    registered["metadata"]["annotations"] = {"storage.alpha.kubernetes.io/migrated-plugins": "kubernetes.io/aws-ebs"}
    assert ask([machine, registered, *rest], "explain", "pod/it").json["feasibleNodes"] == ["a-1"]


def test_a_running_pod_is_well_whatever_has_changed_around_it(ask):
    running = pod("it", nodeName="a-1", nodeSelector={"gone": "yes"}) | {"status": {"phase": "Running"}}
    ran = ask([*ZONES, running], "explain", "pod/it")
    assert (ran.status, ran.json["feasibleNodes"]) == (0, ["a-1"])


@pytest.mark.parametrize("message", ["0/3 nodes: 3 Insufficient cpu.", "cannot allocate all claims"])
def test_a_pod_that_the_scheduler_refuses_is_stuck_whatever_our_rules_say(ask, message):
    waiting = {"status": {"conditions": [{"type": "PodScheduled", "reason": "Unschedulable", "message": message}]}}
    ran = ask([*ZONES, pod("it") | waiting], "explain", "pod/it")
    assert (ran.status, ran.json["feasibleNodes"], ran.json["schedulerMessage"]) == (1, EVERY, message)
    assert message in ran.json["summary"]


def test_files_without_csinodes_exclude_no_node_for_the_driver_and_say_so(ask):
    ran = ask([*(obj for obj in ZONES if obj["kind"] == "Node"), *NEW, pod("it", ["data"])], "explain", "pod/it")
    assert (ran.status, ran.json["feasibleNodes"]) == (0, EVERY)
    assert "no CSINode" in ran.json["notes"][0]


@pytest.mark.parametrize(
    "words",
    [
        "pod/it",
        "po/it",
        "pods it",
        "Pod/it",
        "--strict-topology pod/it",
        "pod --strict-topology false it",
        "pvc/data",
        "pvc data -n=apps",
        "persistentvolumeclaim/data",
        "persistentvolumeclaims.v1./data",
        "--namespace apps pvcs/data",
    ],
)
def test_an_object_is_named_as_kubectl_allows_with_flags_on_either_side(tmp_path, words):
    file = saved(tmp_path, [*ZONES, *NEW, pod("it")])
    said = run("explain", "-ojson", *words.split(), "-f", file).json
    assert (said["namespace"], said["name"]) == (APPS, "data" if "data" in words else "it")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("pod/nope", "is not in the files"),
        ("pod/it -n other", "give -n apps"),
        ("node/a-1", "Give pvc/NAME, pod/NAME"),
        ("pod", "Give pvc/NAME, pod/NAME"),
        ("pod/it --topology-key-map=x", "CSI_KEY=LABEL"),
        ("pod/it -o xml", "invalid choice"),
        ("pod/it --kubeconfig no-such-file", "no-such-file"),
    ],
)
def test_a_command_that_cannot_run_ends_with_2_and_the_cause(tmp_path, words, cause):
    ran = run("explain", *words.split(), "-f", saved(tmp_path, [*ZONES, pod("it")]))
    assert (ran.status, ran.out) == (2, "") and cause in ran.err


def test_users_text_is_neither_markup_nor_an_escape_code(ask):
    out = ask([*ZONES, pod("it", nodeSelector={"k": "[/red]:smile:\x1b[2J"})], "explain", "pod/it", output="text").out
    assert r"[/red]:smile:\x1b[2J" in out and "\x1b" not in out


def test_the_zone_labels_of_an_ephemeral_volume_exclude_no_node(ask):
    pod = objects.pod("it", volumes=[{"name": "tmp", "ephemeral": {"volumeClaimTemplate": {"spec": {}}}}])
    scene = [*objects.zonal_nodes("ab", 1), *bound("it-tmp", labels={ZONE: "a"}), pod]
    assert len(ask(scene, "explain", "pod/it").json["feasibleNodes"]) == 2
