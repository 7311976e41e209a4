import pytest

from provisioner.devcluster import objects
from provisioner.devcluster.objects import APPS, ZONE, claim, pod, stateful_set, storage_class
from tests.unit.diagnose.running import run, saved
from tests.unit.diagnose.scenes import bound, stored, volume, warning

CLUSTER = [*objects.zonal_nodes("ab"), storage_class("now", immediate=True), storage_class("late")]
HEALTHY = [*bound("fine"), stored(pod("fine", ["fine"], nodeName="a-1"), phase="Running")]


def over_quota(number):
    pending = stored(claim(f"big-{number}", "now"), phase="Pending")
    message = f"no volume for big-{number}: quota exceeded, request id {number:08}-aaaa-bbbb"
    return [pending, warning(pending, "ProvisioningFailed", message)]


TROUBLE = [
    *CLUSTER,
    *HEALTHY,
    *(obj for n in range(3) for obj in (claim(f"lost-{n}", "typo"), pod(f"web-{n}", [f"lost-{n}"]))),
    *(obj for n in range(4) for obj in over_quota(n)),
    claim("picky", "late", namespace="other"),
    pod("picky", ["picky"], namespace="other", nodeSelector={ZONE: "z"}),
    pod("no-volumes", nodeSelector={ZONE: "z"}),
    volume("old", phase="Released", persistentVolumeReclaimPolicy="Delete", claimRef={"namespace": APPS, "name": "x"}),
]


def test_each_stuck_object_is_in_the_one_group_of_its_root_cause_and_the_largest_comes_first(ask):
    ran = ask(TROUBLE, "explain", "-A")
    groups = ran.json["groups"]
    assert ran.status == 1
    assert [group["objects"] for group in groups] == [
        [*(f"pvc/apps/lost-{n}" for n in range(3)), *(f"pod/apps/web-{n}" for n in range(3))],
        [f"pvc/apps/big-{n}" for n in range(4)],
        ["pvc/other/picky", "pod/other/picky"],
        ["pv/old"],
    ]
    for group, cause in zip(groups, ["StorageClass typo", "quota exceeded", "nodeSelector", "Released"], strict=True):
        assert cause in group["cause"] and group["wayOut"]
    printed = ask(TROUBLE, "explain", "-A", output="text").out
    assert "13 are stuck, with 4 causes" in printed and all(group["wayOut"] in printed for group in groups)


@pytest.mark.parametrize(
    ("words", "sizes"), [("-n other", [2]), ("ns/other", [2]), ("-n apps", [6, 4, 1]), ("", [6, 4, 2, 1])]
)
def test_a_namespace_has_its_own_objects_and_the_pvs_of_its_claims(tmp_path, words, sizes):
    ran = run("explain", *words.split(), "-f", saved(tmp_path, TROUBLE), "-o", "json")
    assert [len(group["objects"]) for group in ran.json["groups"]] == sizes


@pytest.mark.parametrize(
    ("scene", "mark"),
    [(HEALTHY, "✓"), (bound("fine"), "!"), ([*HEALTHY, stored(claim("new", "now"), phase="Pending")], "!")],
)
def test_a_triage_that_finds_nothing_gets_a_tick_only_if_it_saw_all_at_work(ask, scene, mark):
    ran = ask([*CLUSTER, *scene], "explain", "-A", output="text")
    assert ran.status == 0 and ran.out.splitlines()[1][0] == mark


@pytest.mark.parametrize(("scene", "words"), [([], "-A"), (HEALTHY, "-n typo")])
def test_files_with_nothing_to_judge_are_no_success(tmp_path, scene, words):
    ran = run("explain", *words.split(), "-f", saved(tmp_path, [*CLUSTER, *scene]))
    assert ran.status == 2 and "nothing can be judged" in ran.err


@pytest.mark.parametrize("words", ["pod/web-0 pod/fine", "pod web-0 fine web-0", "pod/apps/web-0 po/fine"])
def test_several_objects_get_one_answer(ask, words):
    ran = ask(TROUBLE, "explain", *words.split())
    assert (ran.status, [(one["name"], one["ok"]) for one in ran.json["pods"]]) == (
        1,
        [("web-0", False), ("fine", True)],
    )
    assert [group["objects"] for group in ran.json["groups"]] == [["pod/apps/web-0"]]
    assert "✓ pod/apps/fine" in ask(TROUBLE, "explain", *words.split(), output="text").out


@pytest.mark.parametrize(
    ("words", "cause"),
    [("-A pod/fine", "takes no object"), ("ns/a pod/b", "only operand"), ("pv/no", "Check its name.")],
)
def test_operands_that_make_no_sense_are_refused(ask, words, cause):
    ran = ask(TROUBLE, "explain", *words.split())
    assert ran.status == 2 and cause in ran.err


def test_a_stateful_set_stands_for_its_pods_and_claims_and_for_the_pods_that_it_lacks(ask):
    workload = stored(stateful_set("db", "late", 2))
    first = [*bound("data-db-0"), stored(pod("db-0", ["data-db-0"], nodeName="a-1"), phase="Running")]
    stranger = pod("db-backup-0", ["nothing"])
    quota = warning(workload, "FailedCreate", "exceeded quota: pods")
    [group] = ask([*CLUSTER, workload, *first, stranger, quota], "explain", "sts/db").json["groups"]
    assert group["objects"] == ["sts/apps/db"] and "db-1" in group["example"] and "exceeded quota" in group["cause"]

    workload["spec"] |= {"replicas": 3, "podManagementPolicy": "OrderedReady"}
    second = [claim("data-db-1", "typo"), pod("db-1", ["data-db-1"])]
    [group] = ask([*CLUSTER, workload, *first, *second], "explain", "sts/db").json["groups"]
    assert group["objects"] == ["sts/apps/db", "pod/apps/db-1", "pvc/apps/data-db-1"]

    workload["spec"]["replicas"] = workload["status"]["readyReplicas"] = 1
    said = ask([*CLUSTER, workload, *first], "explain", "sts/db").json
    assert said["ok"] and said["confirmed"]


def test_a_namespace_that_cannot_exist_gets_a_note(ask):
    assert "'Apps', which is not a valid name" in ask([claim("x", "now", namespace="Apps")], "explain", "-A").out
