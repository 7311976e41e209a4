"""plan's dry runs, and its table, against a real API server."""

from provisioner.devcluster import objects
from provisioner.devcluster.objects import APPS, named
from tests.harness import eventually
from tests.unit.diagnose.plan.cases import CASES, CLASSES, REFUSED, edited, refusals
from tests.unit.diagnose.running import run, saved
from tests.unit.diagnose.scenes import volume

KINDS = {case.manifest["kind"] for case in CASES.values()}


def grant(api, cluster, *verbs):
    """To the user `sidecar`, whose requests are in the audit log."""
    name = f"planner-{verbs[0]}"
    api.create(named("ClusterRole", name, rules=[{"apiGroups": ["*"], "resources": ["*"], "verbs": list(verbs)}]))
    subjects = [{"kind": "User", "name": "sidecar"}]
    api.create(named("ClusterRoleBinding", name, roleRef={"kind": "ClusterRole", "name": name}, subjects=subjects))
    asked = {"user": "sidecar", "resourceAttributes": {"group": "apps", "resource": "statefulsets", "verb": verbs[0]}}
    eventually(lambda: api.create({"kind": "SubjectAccessReview", "metadata": {}, "spec": asked})["status"]["allowed"])
    cluster.forget_requests()


def test_the_server_and_the_table_agree_and_nothing_is_changed(api, cluster, permissions, tmp_path):
    api.create_all([*objects.zonal_nodes("a"), *CLASSES])
    api.create_all(case.existing for case in CASES.values() if case.existing)
    file = saved(tmp_path, [case.manifest for case in CASES.values()])

    def versions():
        return {obj["metadata"]["uid"]: obj["metadata"]["resourceVersion"] for kind in KINDS for obj in api.list(kind)}

    def plan():
        report = run("plan", "-f", file, "--kubeconfig", cluster.kubeconfig("sidecar"), "-o", "json").json
        writes = eventually(lambda: [one for one in cluster.requests() if one.verb not in ("get", "list")])
        assert all("dryRun=All" in write.uri for write in writes)
        assert refusals(report) == REFUSED
        return {one["judgedBy"] for one in report["objects"]}, {write.status for write in writes}

    before = versions()
    permissions.withhold("persistentvolumes", "create", "patch")
    grant(api, cluster, "list")
    assert plan()[1] == {403}
    grant(api, cluster, "patch", "create")
    judges, statuses = plan()
    assert judges == {"server"} and {200, 201, 422} <= statuses
    assert versions() == before


def test_the_server_judges_what_the_table_does_not_know(api, cluster, tmp_path):
    secret = volume("share", mountOptions=["password=hunter2"])
    api.create_all([*objects.zonal_nodes("a"), *CLASSES, secret])
    dropped = objects.claim("copy", "fixed", dataSource={"kind": "VolumeSnapshot", "name": "nightly"})
    assert "dataSource" not in api.create(edited(dropped, {"metadata/name": "proof"}))["spec"]
    manifests = [
        {"apiVersion": "v1"} | named("Service", "no-ports", APPS, spec={}),
        {"apiVersion": "example.com/v1"} | named("Database", "not-served", APPS),
        edited(secret, {"spec/unheardOf": 1}),
        dropped,
        # These two are refused only because a dry run stores nothing.
        *(named("Namespace", "new"), objects.claim("early", "fixed", namespace="new")),
        {"apiVersion": "scheduling.k8s.io/v1"} | named("PriorityClass", "high", value=1),
        objects.pod("urgent", priorityClassName="high"),
    ]
    ran = run("plan", "-f", saved(tmp_path, manifests), "--kubeconfig", cluster.kubeconfig(), "-o", "json")
    rules = {one["name"]: one["problems"][0]["rule"] for one in ran.json["objects"] if not one["ok"]}
    assert rules == {"no-ports": "apiServer", "not-served": "apiServer", "share": "apiServer", "copy": "dataSource"}
    assert ran.status == 1 and "unheardOf" in ran.out and "hunter2" not in ran.out
