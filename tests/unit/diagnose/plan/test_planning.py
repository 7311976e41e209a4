import pytest

from provisioner.devcluster import objects
from provisioner.devcluster.objects import (
    APPS,
    DRIVER,
    DRIVER_ZONE,
    HOSTNAME,
    ZONE,
    apart,
    named,
    stateful_set,
    storage_class,
)
from tests.unit.diagnose.running import run, saved
from tests.unit.diagnose.scenes import REQUIRED, bound, capacity, deployment, in_place, lease, term, volume

ZONES = [*objects.zonal_nodes("abc", 2), storage_class("fast")]
WEB = {"app": "web"}


def replicas(ran, number=0):
    return ran.json["workloads"][number]["replicas"]


def test_replicas_are_placed_in_turn_each_with_its_volumes_request_and_affinity(ask):
    ran = ask(
        [*ZONES, stateful_set("web", "fast", 3, affinity=apart(WEB))],
        "plan",
        f"--topology-key-map={DRIVER_ZONE}={ZONE}",
    )
    assert ran.status == 0
    assert [(one["name"], one["zone"], one["possibleNodes"]) for one in replicas(ran)] == [
        ("web-0", "a", 6),
        ("web-1", "b", 4),
        ("web-2", "c", 2),
    ]
    for replica in replicas(ran):
        [claim] = replica["claims"]
        assert claim["name"] == f"data-{replica['name']}"
        assert claim["request"]["accessibilityRequirements"]["preferred"][0] == {
            "segments": {DRIVER_ZONE: replica["zone"]}
        }
        assert claim["nodeAffinity"] == {"required": in_place(ZONE, replica["zone"])}


@pytest.mark.parametrize(
    "workload", [stateful_set("web", "fast", 4, affinity=apart(WEB)), deployment("web", 4, affinity=apart(WEB))]
)
def test_the_replica_that_has_no_node_is_named_with_its_reason(ask, workload):
    ran = ask([*ZONES, workload], "plan", output="text")
    assert ran.status == 1
    assert "replica 4 has 0 possible nodes, because anti-affinity with pods web" in ran.out
    assert "replica 3 has" not in ran.out


def test_an_immediate_volume_is_made_first_and_can_strand_its_pod(ask):
    scene = [*ZONES, storage_class("now", immediate=True), stateful_set("web", "now", 3, nodeSelector={ZONE: "a"})]
    found = replicas(ask(scene, "plan"))
    assert sorted(one["ok"] for one in found) == [False, False, True]
    assert {tuple(cause["rule"] for cause in one["conflict"]) for one in found} == {
        (),
        ("volumeAffinity", "nodeSelector"),
    }


def test_a_pod_may_need_one_that_comes_later_in_the_files(ask):
    follower = deployment("web", 2, affinity={"podAffinity": {REQUIRED: [term({"app": "db"})]}})
    ran = ask([*ZONES, follower, deployment("db", 1, nodeSelector={ZONE: "c"})], "plan")
    assert ran.status == 0 and [one["zone"] for one in replicas(ran)] == ["c", "c"]


def test_free_pvs_are_used_up(ask):
    local = [volume(f"v-{on}", in_place(HOSTNAME, on), storageClassName="local") for on in ("a-1", "c-2")]
    found = replicas(
        ask(
            [*ZONES, *local, storage_class("local", "kubernetes.io/no-provisioner"), stateful_set("web", "local", 3)],
            "plan",
        )
    )
    assert [(one["node"], one["claims"][0]["volume"]) for one in found] == [
        ("a-1", "v-a-1"),
        ("c-2", "v-c-2"),
        ("", ""),
    ]


def test_capacity_is_used_up(ask):
    pools = [named("CSIDriver", DRIVER, spec={"storageCapacity": True}), capacity("c", "fast", {ZONE: "b"}, "2500Mi")]
    found = replicas(ask([*ZONES, *pools, stateful_set("web", "fast", 3)], "plan"))
    assert [one["zone"] for one in found] == ["b", "b", ""] and found[2]["conflict"][0]["rule"] == "capacity"


def test_a_workload_that_runs_keeps_its_volumes_and_is_not_in_its_own_way(ask):
    def running(name, on, kind, owner, app):
        meta = {
            "name": name,
            "namespace": APPS,
            "uid": name,
            "labels": {"app": app},
            "ownerReferences": [{"kind": kind, "name": owner}],
        }
        return objects.pod(name, nodeName=on, affinity=apart({"app": app})) | {"metadata": meta}

    scene = [*ZONES, *bound("data-web-0", in_place(ZONE, "c")), running("web-0", "c-2", "StatefulSet", "web", "web")]
    scene += [running(f"api-5d-{zone}", f"{zone}-2", "ReplicaSet", "api-5d", "api") for zone in "abc"]
    scene += [stateful_set("web", "fast", 3, affinity=apart(WEB)), deployment("api", 3, affinity=apart({"app": "api"}))]
    ran = ask(scene, "plan")
    assert ran.status == 0
    assert [(one["zone"], one["claims"][0]["state"]) for one in replicas(ran)] == [
        ("c", "Bound"),
        ("a", "Provisioning"),
        ("b", "Provisioning"),
    ]
    assert [one["node"] for one in replicas(ran, 1)] == ["a-2", "b-2", "c-2"]


def test_replicas_that_share_a_claim_follow_its_volume_and_only_one_node_can_mount_it(ask):
    ran = ask([*ZONES, objects.claim("shared", "fast"), deployment("web", 4, ["shared"])], "plan")
    assert [one["node"] for one in replicas(ran)] == ["a-1", "a-2", "a-2", "a-1"]
    assert [one["ok"] for one in replicas(ran)] == [True, False, False, True] and ran.status == 1
    assert "ReadWriteOnce, and in use by pod web#1 on node a-1" in replicas(ran)[1]["summary"]
    assert "strategy Recreate" in ran.json["workloads"][0]["warnings"][0]


def test_one_f_takes_all_the_files_that_a_shell_pattern_gives(tmp_path):
    files = saved(tmp_path, ZONES, "cluster.json"), saved(tmp_path, [deployment("web", 2)], "web.json")
    assert len(replicas(run("plan", "-f", *files, "-o", "json"))) == 2


def test_defaults_may_be_left_out(tmp_path):
    (tmp_path / "all.yaml").write_text("""
kind: Node
metadata: {name: only}
---
kind: StorageClass
metadata: {name: std, annotations: {storageclass.kubernetes.io/is-default-class: "true"}}
provisioner: example.csi.io
---
kind: StatefulSet
metadata: {name: db}
spec:
  selector: {matchLabels: {app: db}}
  template: {metadata: {labels: {app: db}}}
  volumeClaimTemplates:
  - {metadata: {name: data}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1000}}}}
""")
    ran = run("plan", "-f", tmp_path, "-o", "json")
    [replica] = replicas(ran)
    assert (ran.status, replica["node"], replica["claims"][0]["storageClass"]) == (0, "only", "std")


@pytest.mark.parametrize(
    ("scene", "status", "words"),
    [
        ([*ZONES, objects.claim("lone", "typo")], 1, "StorageClass typo"),
        ([*ZONES, stateful_set("web", "typo", 1)], 1, "because its claim data-web-0 needs the StorageClass typo"),
        (
            [*ZONES, storage_class("odd", "typo", immediate=True), stateful_set("web", "odd", 1)],
            1,
            "No node offers topology",
        ),
        ([*ZONES, objects.pod("lone", nodeSelector={"a": "b"})], 1, "it has 0 possible nodes"),
        ([deployment("web", 1)], 1, "the files hold no Node"),
        ([*ZONES, deployment("web", 0)], 0, "no replicas"),
        ([*ZONES, deployment("web", 40)], 0, "and 28 more"),
        ([*ZONES, deployment("web", 10**9)], 2, "the limit is 5,000"),
    ],
)
def test_the_exit_status_and_the_text_agree(ask, scene, status, words):
    ran = ask(scene, "plan", output="text")
    assert ran.status == status and words in ran.out + ran.err


def test_what_is_stuck_in_a_dump_does_not_fail_the_plan_of_a_manifest(ask):
    dumped = [objects.pod("old", nodeSelector={"a": "b"}), objects.claim("old", "typo")]
    for obj in dumped:
        obj["metadata"]["uid"] = "stored"
    ran = ask([*ZONES, *dumped, deployment("web", 1)], "plan")
    assert (ran.status, [one["name"] for one in ran.json["workloads"]], ran.json["claims"]) == (0, ["web"], [])
    alone = ask([*ZONES, *dumped], "plan")
    assert (alone.status, len(alone.json["workloads"]), len(alone.json["claims"])) == (1, 1, 1)


DATABASE = {"apiVersion": "example.com/v1", "kind": "Database", "metadata": {"name": "orders"}}
WARNINGS = {
    "an operator's kind": ([DATABASE, deployment("web", 1)], "kind Database"),
    "a node without the driver": ([*objects.node("metal", {}, None), stateful_set("web", "fast", 1)], "node metal"),
    "a volume that is in the right zone by luck": (
        [
            storage_class("now", immediate=True),
            stateful_set("web", "now", 1, affinity={"nodeAffinity": {REQUIRED: in_place(ZONE, "a", "b")}}),
        ],
        "WaitForFirstConsumer",
    ),
    "another scheduler": ([deployment("web", 1, schedulerName="batch")], "scheduler batch"),
    "a dead sidecar": ([lease(3600), stateful_set("web", "fast", 1)], "has expired"),
}


@pytest.mark.parametrize(("scene", "words"), WARNINGS.values(), ids=WARNINGS)
def test_a_warning_costs_the_tick_and_with_fail_on_the_exit_status(ask, scene, words):
    ran = ask([*ZONES, *scene], "plan", output="text")
    assert ran.status == 0 and words in ran.out and ran.out.splitlines()[1].startswith("! ")
    strict = ask([*ZONES, *scene], "plan", "--fail-on=warning")
    assert (strict.status, strict.json["ok"]) == (1, False) and words in " ".join(strict.json["warnings"])


def test_a_plan_without_warnings_passes_fail_on_warning(ask):
    scene = [*ZONES, stateful_set("web", "fast", 2), named("Service", "web", APPS)]
    ran = ask(scene, "plan", "--fail-on=warning", output="text")
    assert ran.status == 0 and ran.out.splitlines()[1].startswith("✓ ")


@pytest.mark.parametrize(
    ("trace", "class_name", "said"),
    [
        (objects.node("k", {"karpenter.sh/nodepool": "default"}, None), "fast", "Karpenter"),
        (
            [objects.pod("cluster-autoscaler-5d", nodeName="a-1") | {"status": {"phase": "Running"}}],
            "fast",
            "Cluster Autoscaler",
        ),
        (objects.node("k", {"karpenter.sh/nodepool": "default"}, None), "typo", None),
        ([], "fast", None),
    ],
)
def test_an_autoscaler_is_named_only_where_a_new_node_would_help(ask, trace, class_name, said):
    ran = ask([*ZONES, *trace, stateful_set("web", class_name, 1, nodeSelector={"gpu": "yes"})], "plan")
    assert ran.status == 1
    assert [one.partition(" is an autoscaler")[0] for one in ran.json["warnings"]] == ([said] if said else [])
