"""explain against the real kube-scheduler, on seeded random clusters. EXPLAIN_SEEDS=FIRST:END runs other seeds."""

import asyncio
import json
import os
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from provisioner.cli import common
from provisioner.cli.sidecar import flags
from provisioner.devcluster import objects, programs
from provisioner.diagnose.explain.pod_answer import explain_pod
from provisioner.diagnose.state.cluster_state import ClusterState
from provisioner.diagnose.state.contents import Contents
from provisioner.diagnose.state.kinds import Wanted
from provisioner.diagnose.state.live import read_cluster
from provisioner.kube import config
from tests.harness import eventually
from tests.unit.diagnose.running import run, saved
from tests.unit.diagnose.scenes import RandomCluster

SEEDS = range(*map(int, os.environ.get("EXPLAIN_SEEDS", "0:4").split(":")))


@pytest.fixture
def start_witnessed_scheduler(cluster, workspace):
    """A scheduler whose extender is told each pod's feasible nodes, and refuses them all, so nothing changes."""
    feasible = {}

    class Extender(BaseHTTPRequestHandler):
        def do_POST(self):
            asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            feasible[asked["Pod"]["metadata"]["name"]] = sorted(asked["NodeNames"])
            body = json.dumps(
                {"NodeNames": [], "FailedAndUnresolvableNodes": dict.fromkeys(asked["NodeNames"], "seen")}
            )
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body.encode())

        def log_message(self, *_):
            pass

    def start():
        settings = {
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "clientConnection": {"kubeconfig": str(cluster.kubeconfig()), "qps": 2000, "burst": 2000},
            "leaderElection": {"leaderElect": False},
            "extenders": [
                {
                    "urlPrefix": f"http://127.0.0.1:{server.server_port}",
                    "filterVerb": "filter",
                    "nodeCacheCapable": True,
                }
            ],
        }
        (file := workspace.folder / "scheduler.json").write_text(json.dumps(settings))
        command = [programs.control_plane() / "kube-scheduler", f"--config={file}", "--secure-port=0"]
        workspace.child("kube-scheduler", command).start()
        return feasible

    with ThreadingHTTPServer(("127.0.0.1", 0), Extender) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield start
        server.shutdown()


def create(api, made):
    api.create_all(obj for obj in made if obj["kind"] == "Namespace")
    claims = {obj["metadata"]["name"] for obj in made if obj["kind"] == "PersistentVolumeClaim"}
    for obj in api.create_all(obj for obj in made if obj["kind"] != "Namespace"):
        if obj["kind"] == "Pod":
            finish(api, obj, claims)


def finish(api, pod, claims):
    """Starts the deletion of a pod that is to be terminating, and makes the claims of its ephemeral volumes."""
    name, namespace = pod["metadata"]["name"], pod["metadata"]["namespace"]
    if pod["metadata"].get("finalizers"):
        api.delete("Pod", name, namespace)
    owner = {"apiVersion": "v1", "kind": "Pod", "name": name, "uid": pod["metadata"]["uid"], "controller": True}
    for volume in pod["spec"].get("volumes", ()):
        if "ephemeral" in volume and (claim := f"{name}-{volume['name']}") not in claims:
            spec, metadata = volume["ephemeral"]["volumeClaimTemplate"]["spec"], {"ownerReferences": [owner]}
            api.create(objects.named("PersistentVolumeClaim", claim, namespace, metadata=metadata, spec=spec))


def judged(pod):
    return pod["spec"].get("nodeName") or pod["status"].get("conditions")


def explained(snapshot):
    cluster = common.cluster_of(snapshot, flags.parse([]))
    return {name: explain_pod(cluster, pod) for (_, name), pod in snapshot.pods.items() if name.startswith("p")}


@pytest.mark.parametrize("seed", SEEDS)
def test_feasible_nodes_are_exactly_the_schedulers(seed, api, cluster, start_witnessed_scheduler, tmp_path):
    scene = RandomCluster(seed, probes=100)
    if programs.kubernetes_is_before(32):  # Its scheduler does not count these against a node's limit.
        scene.objects = [obj for obj in scene.objects if obj["kind"] != "VolumeAttachment"]
    create(api, scene.objects + scene.probes)
    theirs = start_witnessed_scheduler()
    eventually(lambda: all(map(judged, api.list("Pod"))), what="the scheduler to try every pod")

    live, from_files = ClusterState(time.time()), ClusterState(time.time())
    asyncio.run(read_cluster(config.for_command(str(cluster.kubeconfig())), live, map(Wanted, common.FOR_PLACEMENT)))
    # The file has the objects as they were written, without what the API server fills in.
    Contents([str(saved(tmp_path, scene.objects + scene.probes))]).lay_over(from_files)

    for snapshot in (live, from_files):
        reports = explained(snapshot)
        assert len(reports) == len(scene.probes)
        for pod in scene.probes:
            report = reports[pod["metadata"]["name"]]
            assert report.feasible_nodes == theirs.get(report.name, []), (pod, report.rules, report.scheduler_message)
    assert theirs
    limited = sum(any(rule.rule == "volumeLimit" for rule in report.rules) for report in reports.values())
    print(f"{len(scene.probes)} pods agree; {len(theirs)} of them have a node, and {limited} meet a volume limit")


@pytest.mark.parametrize("seed", SEEDS[:2])
def test_the_scheduler_places_a_pod_on_a_feasible_node_or_neither_finds_one(seed, api, cluster):
    scene = RandomCluster(1000 + seed, probes=16)
    create(api, scene.objects)
    cluster.scheduler.start()
    kubeconfig, outcomes = cluster.kubeconfig(), set()
    for pod in scene.probes:
        name, namespace = pod["metadata"]["name"], pod["metadata"]["namespace"]
        # Binding a claim that waits for its pod takes the PV controller and a sidecar.
        claimed = (one for one in pod["spec"]["volumes"] if "ephemeral" not in one)
        volumes = [one for one in claimed if not one["persistentVolumeClaim"]["claimName"].startswith("w")]
        api.create(
            objects.pod(
                name,
                labels=pod["metadata"]["labels"],
                namespace=namespace,
                **pod["spec"]
                | {
                    "volumes": volumes,
                    "containers": [{"name": "main", "image": "busybox"}],
                    "schedulingGates": [{"name": "hold"}],
                },
            )
        )
        ran = run("explain", f"pod/{name}", "--kubeconfig", kubeconfig, "-n", namespace, "-o", "json")

        api.patch("Pod", name, {"spec": {"schedulingGates": None}}, namespace)
        tried = api.wait(
            "Pod",
            name,
            lambda p: p["spec"].get("nodeName") or p["status"]["conditions"][0]["reason"] == "Unschedulable",
            namespace,
        )
        if node := tried["spec"].get("nodeName"):
            assert node in ran.json["feasibleNodes"]
            # The scheduler places a pod even where it cannot mount its volume.
            assert ran.status == 0 or any(cause["rule"] == "readWriteOnce" for cause in ran.json["conflict"])
        else:
            assert ran.json["feasibleNodes"] == [] and ran.status == 1
            api.delete("Pod", name, namespace)
        outcomes.add(ran.status)
    assert outcomes == {0, 1}
