"""explain and plan on a live cluster, and against what the sidecar really does."""

import json
import socket

import pytest
from google.protobuf.json_format import MessageToDict

from provisioner.devcluster import objects
from provisioner.devcluster.objects import APPS, ZONE, apart, named
from provisioner.kube.api.names import lease_name
from tests.harness import MAP_ZONE, eventually, handed_claim, run_cli, wait_for_event, wait_for_volume
from tests.unit.diagnose.running import run, saved
from tests.unit.diagnose.scenes import bound, in_place

DB = {"app": "db"}
STUCK_POD = [
    *objects.zonal_nodes("ab"),
    *bound("data", in_place(ZONE, "a")),
    objects.pod("db", labels=DB, nodeName="a-1"),
    objects.pod("backup", ["data"], affinity=apart(DB)),
]


def test_the_cluster_and_namespace_are_chosen_as_kubectl_does(api, cluster, tmp_path):
    api.create_all(STUCK_POD)
    ran = run_cli("explain", "pod/backup", env={"KUBECONFIG": str(cluster.kubeconfig())})
    assert ran.returncode == 1 and "its volume is in zone a; anti-affinity with pod db excludes zone a" in ran.stdout

    settings = json.loads(cluster.kubeconfig(namespace="default").read_text())
    settings["contexts"].append({"name": "other", "context": {"cluster": "local", "user": "local", "namespace": APPS}})
    (file := tmp_path / "kubeconfig").write_text(json.dumps(settings))
    assert run("explain", "pod/backup", "--kubeconfig", file).status == 2
    assert run("explain", "pod/backup", "--kubeconfig", file, "-n", APPS).status == 1
    assert run("explain", "pod/backup", "--kubeconfig", file, "--context", "other").status == 1

    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        dead = cluster.kubeconfig(server=f"https://127.0.0.1:{closed.getsockname()[1]}")
        ran = run("explain", "pod/backup", "--kubeconfig", dead)
    assert ran.status == 2 and "Check the kubeconfig" in ran.err


def test_a_missing_permission_narrows_the_answer_and_says_so(api, cluster):
    api.create_all(STUCK_POD)
    kubeconfig = cluster.kubeconfig("nobody")

    def grant(kind, namespace, resources, verbs):
        name, who = f"reader-{'-'.join(resources)}", [{"kind": "User", "name": "nobody"}]
        api.create(named(kind, name, namespace, rules=[{"apiGroups": [""], "resources": resources, "verbs": verbs}]))
        api.create(named(f"{kind}Binding", name, namespace, roleRef={"kind": kind, "name": name}, subjects=who))

    def once(missing):
        """The answer, as soon as the server has seen the grant."""

        def check():
            ran = run("explain", "pod/backup", "--kubeconfig", kubeconfig, "-o", "json")
            return ran.out and not any(f"list {missing}, so" in note for note in ran.json["notes"]) and ran

        return eventually(check)

    ran = run("explain", "pod/backup", "--kubeconfig", kubeconfig)
    assert ran.status == 2 and "No permission to list pods" in ran.err

    grant("Role", APPS, ["pods"], ["get"])
    said = once("nothing").json
    assert (
        "nodes cannot be read" in said["summary"]
        and "No permission to list nodes, so no node is judged." in said["notes"]
    )

    grant("Role", APPS, ["pods", "persistentvolumeclaims"], ["list"])
    grant("ClusterRole", None, ["nodes"], ["list"])
    once("pods")
    said = once("nodes").json
    assert said["feasibleNodes"] == ["b-1"]
    assert "No permission to list persistentvolumes, so volumes are not judged." in said["notes"]
    assert any(f"pods outside namespace {APPS}" in note for note in said["notes"])


def test_the_commands_only_read(api, cluster):
    api.create_all(STUCK_POD)
    where = ["--kubeconfig", cluster.kubeconfig("sidecar")]
    for command in (["explain", "pvc/data"], ["doctor"], ["volumes"]):
        assert run(*command, *where).status == 0
    assert {request.verb for request in eventually(cluster.requests)} == {"list"}


def test_the_request_affinity_and_refusal_are_the_sidecars_own(api, cluster, start_driver, start_sidecar):
    driver = start_driver(capabilities={"CREATE_DELETE_VOLUME"})
    flags = [MAP_ZONE, "--extra-create-metadata", "--default-fstype=xfs"]
    classes = [
        objects.storage_class("late", allowed=[{ZONE: ["a", "b"]}], parameters={"type": "ssd"}),
        objects.storage_class("now", immediate=True),
    ]
    api.create_all([*objects.zonal_nodes("abc"), *classes])
    claims = api.create_all([handed_claim("one", "late", "b-1"), handed_claim("data-web-1", "now")])
    refused = api.create(handed_claim("refused", "late", "c-1"))

    def explain(claim):
        return run(
            "explain", "pvc", claim["metadata"]["name"], "--kubeconfig", cluster.kubeconfig(), *flags, "-o", "json"
        ).json

    foreseen = [explain(claim) for claim in claims]
    start_sidecar(driver, *flags)
    for claim, said in zip(claims, foreseen, strict=True):
        pv = wait_for_volume(api, claim)
        [sent] = [call for call in driver.calls("CreateVolume") if call.name == pv["metadata"]["name"]]
        assert said["request"] == MessageToDict(sent)
        assert said["nodeAffinity"] == pv["spec"]["nodeAffinity"]
    said = explain(refused)
    event = wait_for_event(api, refused, "ProvisioningFailed", f"{said['summary']} {said['wayOut']}")
    assert "csi-provisioner explain pvc/refused" in event["message"]


def test_a_triage_groups_the_sidecars_real_warnings_and_finds_it_dead(api, cluster, driver, start_sidecar):
    secret = {f"csi.storage.k8s.io/provisioner-secret-{part}": "absent" for part in ("name", "namespace")}
    classes = [
        objects.storage_class("locked", immediate=True, parameters=secret),
        objects.storage_class("now", immediate=True),
    ]
    api.create_all([*objects.zonal_nodes("ab"), *classes])
    locked = api.create_all(handed_claim(name, "locked") for name in ("one", "two"))
    api.create(objects.pod("web", ["one"]))
    sidecar = start_sidecar(driver, "--leader-election")
    for claim in locked:
        wait_for_event(api, claim, "ProvisioningFailed")

    def groups():
        ran = run("explain", "-A", "--kubeconfig", cluster.kubeconfig(), "-o", "json")
        assert ran.status == 1
        return ran.json["groups"]

    [group] = groups()
    assert group["objects"] == [f"pvc/{APPS}/one", f"pvc/{APPS}/two", f"pod/{APPS}/web"]
    assert "absent" in group["cause"] and "Create that Secret" in group["wayOut"]

    sidecar.kill()
    api.create(handed_claim("three", "now"))
    long_ago = {"spec": {"renewTime": "2020-01-01T00:00:00.000000Z"}}
    api.patch("Lease", lease_name(objects.DRIVER), long_ago, objects.CSI)
    [group] = groups()
    assert len(group["objects"]) == 4 and "has expired" in group["cause"]


@pytest.mark.usefixtures("controller_manager", "scheduler")
def test_a_plan_over_the_cluster_comes_true(api, cluster, driver, start_sidecar, tmp_path):
    api.create_all(
        [*objects.zonal_nodes("abc"), objects.storage_class("fast"), objects.pod("old", labels=DB, nodeName="b-1")]
    )
    workload = objects.stateful_set("db", "fast", 3, affinity=apart(DB))
    file = saved(tmp_path, [workload])

    def planned(ran):
        return sorted(replica["zone"] for replica in ran["workloads"][0]["replicas"])

    before = run("plan", "-f", file, "--kubeconfig", cluster.kubeconfig(), "-o", "json")
    assert (before.status, planned(before.json)) == (1, ["", "a", "c"])

    start_sidecar(driver)
    api.create(workload)

    def settled():
        pods = [pod for pod in api.list("Pod") if pod["metadata"]["name"].startswith("db-")]
        return sorted(pod["spec"].get("nodeName", "")[:1] for pod in pods) == ["", "a", "c"]

    eventually(settled)
    api.delete("Pod", "old")
    eventually(lambda: all(pod["spec"].get("nodeName") for pod in api.list("Pod")))
    # What the real controllers have written is sound, though no attacher answers their VolumeAttachments.
    said = run("explain", "pvc/data-db-0", "-n", APPS, "--kubeconfig", cluster.kubeconfig(), "-o", "json").json
    assert said["state"] == "Bound" and [text for text in said["warnings"] if "VolumeAttachment" not in text] == []
    # Applied once more, it finds its own pods and volumes. Files without nodes take the current cluster.
    after = run_cli("plan", "-f", file, "-o", "json", env={"KUBECONFIG": str(cluster.kubeconfig())})
    replicas = json.loads(after.stdout)["workloads"][0]["replicas"]
    assert after.returncode == 0 and {replica["claims"][0]["state"] for replica in replicas} == {"Bound"}
    assert {one["name"]: one["node"] for one in replicas} == {
        p["metadata"]["name"]: p["spec"]["nodeName"] for p in api.list("Pod")
    }
