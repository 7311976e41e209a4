"""What plan says of manifests without asking an API server."""

import pytest
import yaml

from provisioner.devcluster import objects
from provisioner.devcluster.objects import APPS, ZONE, apart, named
from provisioner.volumes.repairs import HELD, REPAIR
from tests.harness.manifests import DEPLOY
from tests.unit.diagnose.plan.cases import BOUND, CASES, CLASSES, REFUSED, SIZE, TEMPLATE, edited, refusals
from tests.unit.diagnose.running import run, saved
from tests.unit.diagnose.scenes import ago, bound, deployment, in_place, stored, volume

NODES = objects.zonal_nodes("ab")
SCENE = [*NODES, *map(stored, CLASSES)]


def running_set(class_name, replicas=2, **spec):
    """The manifest, and what a cluster holds of it."""
    manifest = objects.stateful_set("db", class_name, replicas)
    manifest["spec"] |= spec
    pairs = [bound(f"data-db-{number}", in_place(ZONE, "a")) for number in range(replicas)]
    edits = {"spec/storageClassName": class_name}
    pairs = [
        (edited(claim, edits), edited(pv, edits | {"spec/persistentVolumeReclaimPolicy": "Delete"}))
        for claim, pv in pairs
    ]
    return manifest, [stored(manifest), *(stored(obj) for pair in pairs for obj in pair)]


def problem(ran):
    [found] = [problem for one in ran.json["objects"] for problem in one["problems"]]
    assert ran.status == 1
    return found


@pytest.mark.parametrize("form", ["json", "yaml"])
def test_the_table_refuses_what_the_api_server_does(tmp_path, form):
    dump = saved(tmp_path, [*SCENE, *(stored(case.existing) for case in CASES.values() if case.existing)])
    manifests = saved(tmp_path, [case.manifest for case in CASES.values()], f"manifests.{form}")
    if form == "yaml":
        manifests.write_text(yaml.safe_dump_all(case.manifest for case in CASES.values()))
    assert refusals(run("plan", "-f", manifests, "-f", dump, "-o", "json").json) == REFUSED


def test_a_stateful_set_grows_by_its_claims_and_is_then_replaced_without_them(ask):
    manifest, cluster = running_set("growing", persistentVolumeClaimRetentionPolicy={"whenDeleted": "Delete"})
    retain, grow, delete, _ = problem(ask([*SCENE, *cluster, edited(manifest, {f"{TEMPLATE}/{SIZE}": "5Gi"})], "plan"))[
        "steps"
    ]
    assert '"whenDeleted":"Retain"' in retain
    assert "kubectl patch pvc data-db-0 data-db-1 -p" in grow and '"5Gi"' in grow
    assert "kubectl delete statefulset db --cascade=orphan -n apps" in delete


@pytest.mark.parametrize(
    ("edits", "words"),
    [({f"{TEMPLATE}/{SIZE}": "5Gi"}, "allowVolumeExpansion"), ({f"{TEMPLATE}/metadata/name": "new"}, "empty volumes")],
)
def test_no_steps_are_given_that_would_fail_or_lose_the_data(ask, edits, words):
    manifest, cluster = running_set("fixed")
    found = problem(ask([*SCENE, *cluster, edited(manifest, edits)], "plan"))
    assert words in found["wayOut"] and not found["steps"]


def test_another_class_is_answered_with_the_move_command(ask):
    manifest, cluster = running_set("fixed")
    changed = edited(manifest, {f"{TEMPLATE}/spec/storageClassName": "growing"})
    command = "`csi-provisioner move sts/db -n apps --class=growing`"
    assert command in problem(ask([*SCENE, *cluster, changed], "plan"))["steps"][-1]
    recreated = ask([*SCENE, *cluster[1:], changed], "plan")
    assert recreated.status == 0 and command in recreated.json["warnings"][0]
    claim = edited(BOUND, {"spec/storageClassName": "fixed", "status": None})
    assert "move pvc/x -n apps --class=fixed" in problem(ask([*SCENE, stored(BOUND), claim], "plan"))["wayOut"]


def test_a_copy_from_the_cluster_that_was_edited_is_a_manifest(ask):
    copy = edited(stored(BOUND), {SIZE: "1Gi"})
    assert "cannot shrink" in problem(ask([*SCENE, stored(BOUND), copy], "plan"))["message"]


@pytest.mark.parametrize(
    "source",
    [{"kind": "VolumeSnapshot", "name": "nightly"}, {"apiGroup": "v1", "kind": "PersistentVolumeClaim", "name": "a"}],
)
def test_a_source_that_the_api_server_drops_leaves_an_empty_volume(ask, source):
    ran = ask([*SCENE, objects.claim("copy", "fixed", dataSource=source), objects.pod("web", ["copy"])], "plan")
    assert "drops" in problem(ran)["message"] and "empty" in problem(ran)["message"]
    [claim] = ran.json["workloads"][0]["replicas"][0]["claims"]
    assert claim["ok"] and "volumeContentSource" not in claim["request"]


QUOTA = named("ResourceQuota", "budget", APPS, spec={"hard": {"requests.storage": "3Gi"}})
LIMITS = named(
    "LimitRange", "sizes", APPS, spec={"limits": [{"type": "PersistentVolumeClaim", "max": {"storage": "1G"}}]}
)
NEW_SET = objects.stateful_set("db", "fixed", 2)
PROBLEMS = {
    "a Block claim that is mounted": (
        [objects.claim("raw", "fixed", volumeMode="Block"), objects.pod("web", ["raw"])],
        "volumeMode Block",
    ),
    "a template that no claim can come from": ([edited(NEW_SET, {f"{TEMPLATE}/{SIZE}": "0"})], "greater than zero"),
    "a mount that matches no template": (
        [edited(NEW_SET, {"spec/template/spec/containers/0/volumeMounts": [{"name": "typo", "mountPath": "/a"}]})],
        "refuse its pods",
    ),
    "claims that pass a quota only together": (
        [stored(QUOTA, status={"used": {"requests.storage": "2Gi"}}), NEW_SET],
        "2Gi used and 2Gi more",
    ),
    "a LimitRange": ([stored(LIMITS), NEW_SET], "at most 1G"),
}


@pytest.mark.parametrize(("scene", "words"), PROBLEMS.values(), ids=PROBLEMS)
def test_what_is_accepted_and_then_cannot_work_fails_the_plan(ask, scene, words):
    assert words in problem(ask([*SCENE, *scene], "plan"))["message"]


def _warnings():
    manifest, cluster = running_set("fixed", persistentVolumeClaimRetentionPolicy={"whenScaled": "Delete"})
    released = volume("old", phase="Released", claimRef={"namespace": APPS, "name": "data-db-0", "uid": "gone"})
    claim, pv = bound("data")
    moving = stored(pv, annotations={REPAIR: "move"})
    resizing = stored(claim, status={"conditions": [{"type": "Unheard", "status": "True"}]})
    immediate = objects.stateful_set("db", "now", 2, affinity=apart({"app": "db"}))
    return {
        "a Released PV of the claim's name": ([stored(released), NEW_SET], "rebind pvc/data-db-0 pv/old -n apps"),
        "fewer replicas": ([*cluster, edited(manifest, {"spec/replicas": 1})], "reclaim policy of PV pv-data-db-1"),
        "the end of Retain": (
            [stored(released), edited(released, {"spec/persistentVolumeReclaimPolicy": "Delete", "status": None})],
            "deleted at once",
        ),
        "another claimRef": (
            [stored(released), edited(released, {"spec/claimRef": {"namespace": APPS, "name": "new"}, "status": None})],
            "rebind pvc/new pv/old",
        ),
        "a move": ([moving, edited(pv, {"status": None})], "move pvc/data -n apps --apply"),
        "trouble with a claim": ([resizing, stored(pv), objects.pod("web", ["data"])], "Unheard"),
        "Immediate volumes for pods that keep apart": (
            [objects.storage_class("now", immediate=True), immediate],
            "WaitForFirstConsumer",
        ),
    }


@pytest.mark.parametrize(("scene", "words"), _warnings().values(), ids=_warnings())
def test_a_surprise_is_a_warning(ask, scene, words):
    said = ask([*SCENE, *scene], "plan").json
    assert not said["confirmed"] and words in " ".join(said["warnings"])


def test_a_workload_that_runs_but_is_not_in_the_dump_gets_no_tick(ask):
    manifest, [existing, *volumes] = running_set("fixed", 1)
    owner = [{"kind": "StatefulSet", "name": "db"}]
    pod = stored(objects.pod("db-0", ["data-db-0"], nodeName="a-1"), phase="Running", ownerReferences=owner)
    assert ask([*SCENE, *volumes, pod, existing, manifest], "plan").json["confirmed"]
    said = ask([*SCENE, *volumes, pod, manifest], "plan").json
    assert not said["confirmed"] and "kubectl get statefulsets" in " ".join(said["notes"])


def test_a_pod_whose_volume_is_being_moved_gets_the_command_that_finishes_the_move(ask):
    claim, held = bound("data", in_place(HELD, "true"))
    scene = [stored(claim), stored(held, annotations={REPAIR: "move"}), objects.pod("web", ["data"])]
    ran = ask([*SCENE, *scene], "plan", output="text")
    assert ran.status == 1 and "move pvc/data -n apps --apply" in ran.out


def test_nothing_to_judge_is_no_success(ask, tmp_path):
    assert ask([*SCENE, named("ConfigMap", "settings", APPS)], "plan").status == 1
    (rendered := tmp_path / "rendered.yaml").write_text("---\n# Source: chart/templates/db.yaml\n")
    dump = saved(tmp_path, [*map(stored, NODES), stored(deployment("web", 1))])
    ran = run("plan", "-f", dump, "-f", rendered)
    assert ran.status == 2 and "rendered.yaml is empty" in ran.err


def test_the_shipped_manifests_break_no_rule(tmp_path):
    folders = [DEPLOY / name for name in ("examples", "base", "webhook", "label-nodes")]
    said = run("plan", "-f", saved(tmp_path, NODES), *folders, "-o", "json").json
    assert len(said["objects"]) > 10 and [one for one in said["objects"] if not one["ok"]] == []


def job(kind, claim_name):
    spec = {"template": {"spec": objects.pod("it", [claim_name])["spec"]}}
    spec = spec if kind == "Job" else {"schedule": "@daily", "jobTemplate": {"spec": spec}}
    return named(kind, "backup", APPS, apiVersion="batch/v1", spec=spec)


@pytest.mark.parametrize("kind", ["Job", "CronJob"])
def test_the_pod_of_a_job_is_judged_like_any_other(ask, kind):
    claim = objects.claim("data", "growing")
    assert ask([*SCENE, claim, job(kind, "data")], "plan").json["confirmed"]
    [workload] = ask([*SCENE, claim, job(kind, "typo")], "plan").json["workloads"]
    assert workload["kind"] == kind and "typo" in workload["replicas"][0]["summary"]
    block = edited(claim, {"spec/volumeMode": "Block"})
    assert problem(ask([*SCENE, block, job(kind, "data")], "plan"))["rule"] == "volumeMode"


def test_a_job_that_exists_keeps_its_template(ask):
    cluster = [*SCENE, objects.claim("old", "growing"), objects.claim("new", "growing"), stored(job("Job", "old"))]
    assert ask([*cluster, job("Job", "old")], "plan").status == 0
    assert "spec.template" in problem(ask([*cluster, job("Job", "new")], "plan"))["message"]


def snapshot_of(source):
    return named("VolumeSnapshot", "it", APPS, apiVersion="snapshot.storage.k8s.io/v1", spec={"source": source})


KEPT, DISK = (edited(one, {"spec/storageClassName": "growing"}) for one in bound("data", in_place(ZONE, "a")))
KEPT["status"] = {"phase": "Bound", "capacity": {"storage": "1Gi"}}
SILVER = named("VolumeAttributesClass", "silver", apiVersion="storage.k8s.io/v1", driverName="x", parameters={"a": "b"})
IN_VAIN = {
    "gold is not in the files": [stored(SILVER), edited(KEPT, {"spec/volumeAttributesClassName": "gold"})],
    "no resizer will grow it": [
        stored(
            edited(DISK, {"spec/csi": None, "metadata/annotations": None, "spec/nfs": {"server": "s", "path": "/"}})
        ),
        edited(KEPT, {SIZE: "5Gi"}),
    ],
    "fs-type": [objects.storage_class("new", parameters={"csi.storage.k8s.io/fs-type": "xfs"})],
    "its claim typo": [snapshot_of({"persistentVolumeClaimName": "typo"})],
    "its claim absent": [deployment("agent", 1, ["absent"]) | {"kind": "DaemonSet"}],
    "exactly one of": [snapshot_of({})],
    "Terminating": [stored(named("Namespace", APPS), deletionTimestamp=ago(5)), objects.claim("new", "growing")],
}


@pytest.mark.parametrize(("words", "more"), IN_VAIN.items(), ids=IN_VAIN)
def test_a_manifest_that_cannot_be_carried_out_fails_the_plan(ask, words, more):
    disk = [] if more[0]["kind"] == "PersistentVolume" else [stored(DISK)]
    assert words in problem(ask([*SCENE, stored(KEPT), *disk, *more], "plan"))["message"]


def test_a_second_pv_of_a_disk_that_would_be_deleted_is_a_warning(ask):
    first = stored(edited(DISK, {"spec/persistentVolumeReclaimPolicy": "Delete"}))
    twin = edited(DISK, {"metadata/name": "twin", "spec/claimRef": None})
    [warning] = ask([*SCENE, first, twin], "plan").json["warnings"]
    assert "refer to one disk" in warning and "Retain" in warning


def test_a_size_in_thousandths_of_a_byte_is_a_warning(ask):
    assert "500m" in ask([*SCENE, objects.claim("new", "growing", size="500m")], "plan").json["warnings"][0]


def test_a_rolling_update_is_judged_for_every_zone_that_a_new_volume_could_get(ask):
    nodes = [*NODES, *(edited(one, {"metadata/name": "b-2"}) for one in NODES[2:])]
    ran = ask([*nodes, *CLASSES, objects.claim("data", "growing"), deployment("web", 1, ["data"])], "plan")
    assert "rolling update hangs" in ran.json["warnings"][0]
