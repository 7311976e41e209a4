"""What is shipped in deploy/ is accepted by a real API server, and works with the permissions and arguments it has."""

import http.client
from collections import defaultdict

import grpc
import pytest
import yaml

from provisioner import __version__
from provisioner.csi import csi_pb2 as csi
from provisioner.devcluster import objects, permissions
from provisioner.devcluster.client import identity
from provisioner.devcluster.objects import DRIVER_ZONE, named
from tests.harness import affinity, eventually, run_cli
from tests.harness.manifests import DEPLOY, Pod, build, install

NAMESPACE = "csi-provisioner"
RACK, NODE = (DRIVER_ZONE.replace("/zone", level) for level in ("/rack", "/node"))
FOLDERS = ["base", "overlays/mock", "overlays/ebs", "overlays/per-node"]


def register(api, node, socket):
    """Add a node as the kubelet would after asking the driver where it is."""
    with grpc.insecure_channel(f"unix:{socket}") as channel:
        info = csi.NodeGetInfoResponse.FromString(channel.unary_unary("/csi.v1.Node/NodeGetInfo")(b"", timeout=30))
    segment = dict(info.accessible_topology.segments)
    api.create_all(objects.node(node, segment, list(segment)))


def probes_pass(pod):
    container = pod.container("csi-provisioner")
    for probe in (container["readinessProbe"]["httpGet"], container["livenessProbe"]["httpGet"]):
        assert {"name": probe["port"], "containerPort": 8080, "protocol": "TCP"} in container["ports"]
        connection = http.client.HTTPConnection("127.0.0.1", pod.port, timeout=10)
        connection.request("GET", probe["path"])
        status = connection.getresponse().status
        connection.close()
        assert status == 200, probe
    return True


def placed(api, pod):
    """The node of a StatefulSet's pod and the affinity of its volume."""
    node = api.wait("Pod", pod, lambda each: each["spec"]["nodeName"], timeout=60)["spec"]["nodeName"]
    pv = api.get("PersistentVolumeClaim", f"data-{pod}")["spec"]["volumeName"]
    return node, affinity(api.get("PersistentVolume", pv))


def delete_workloads(api):
    for kind in ("StatefulSet", "Pod", "PersistentVolumeClaim"):
        for obj in api.list(kind, objects.APPS):
            api.delete(*identity(obj))
    eventually(lambda: not api.list("PersistentVolume"), what="the volumes to be deleted")


def refused(cluster):
    return {(request.verb, request.resource) for request in cluster.requests() if request.status == 403}


@pytest.mark.parametrize("folder", FOLDERS)
def test_every_container_is_confined_and_bounded(api, folder):
    workloads = [obj for obj in install(api, folder).values() if obj["kind"] in ("Deployment", "DaemonSet")]
    assert workloads
    for workload in workloads:
        template = workload["spec"]["template"]
        for container in template["spec"]["containers"]:
            assert container["securityContext"]["readOnlyRootFilesystem"]
            assert container["resources"]["requests"].keys() == {"cpu", "memory"}
            assert "memory" in container["resources"]["limits"]
        if workload["kind"] == "Deployment":
            restricted = {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
            api.create(named("Namespace", "restricted", metadata=restricted))
            api.create(named("Pod", "admitted", "restricted", spec=template["spec"]))


@pytest.mark.parametrize("folder", FOLDERS)
def test_no_permission_goes_beyond_the_stock_ones_or_reads_secrets(folder):
    granted = defaultdict(set)
    for role in build(folder):
        for rule in role.get("rules", ()):
            for resource in rule["resources"]:
                granted[role["kind"], resource, *rule["apiGroups"]].update(rule["verbs"])
    assert granted
    for (kind, resource, group), verbs in granted.items():
        stock_group, stock_verbs = (permissions.OWN_NAMESPACE if kind == "Role" else permissions.CLUSTER_WIDE)[resource]
        assert resource != "secrets"
        assert group == stock_group
        assert verbs <= set(stock_verbs)


def test_doctor_finds_no_argument_or_permission_amiss():
    for folder in ("overlays/mock", "overlays/per-node"):
        run = run_cli("doctor", "-f", "-", stdin=yaml.safe_dump_all(build(folder)))
        assert run.returncode == 0, run.stdout + run.stderr
        assert "✓ permissions of service account csi-provisioner/csi-provisioner" in run.stdout


def test_the_secrets_component_lets_the_account_get_secrets_but_not_list_them(cluster, api, tmp_path):
    (tmp_path / "deploy").symlink_to(DEPLOY)
    (tmp_path / "kustomization.yaml").write_text("resources: [deploy/base]\ncomponents: [deploy/components/secrets]")
    install(api, tmp_path)

    def allowed(verb):
        user = f"system:serviceaccount:{NAMESPACE}:csi-provisioner"
        spec = {"user": user, "resourceAttributes": {"resource": "secrets", "verb": verb, "namespace": "apps"}}
        return api.create({"kind": "SubjectAccessReview", "metadata": {}, "spec": spec})["status"]["allowed"]

    eventually(lambda: allowed("get"))
    assert not allowed("list")


def test_the_image_names_no_user():
    assert "\nUSER " not in (DEPLOY / "Containerfile").read_text()


def test_the_swap_patch_changes_only_the_image(api):
    containers = [
        {"name": "plugin", "image": "vendor/driver:1"},
        {"name": "csi-provisioner", "image": "sig-storage/csi-provisioner:v6", "args": ["--leader-election"]},
        {"name": "csi-attacher", "image": "sig-storage/csi-attacher:v4"},
    ]
    containers[1]["securityContext"] = {"readOnlyRootFilesystem": True}
    template = {"metadata": {"labels": {"app": "driver"}}, "spec": {"containers": containers}}
    spec = {"selector": {"matchLabels": {"app": "driver"}}, "template": template}
    expected = api.create(named("Deployment", "controller", spec=spec))["spec"]
    expected["template"]["spec"]["containers"][1]["image"] = f"csi-provisioner:{__version__}"

    patch = yaml.safe_load((DEPLOY / "swap/patch.yaml").read_text())
    headers = {"Content-Type": "application/strategic-merge-patch+json"}
    assert api.request("PATCH", api.path("Deployment", "controller"), patch, headers)["spec"] == expected


def test_the_mock_overlay_serves_every_example_and_survives_its_leader(
    cluster, api, workspace, controller_manager, scheduler
):
    installed = install(api, "overlays/mock")
    for node in ("n1", "n2"):
        pod = Pod(cluster, workspace, installed["DaemonSet", "csi-mock-node"], node, node)
        pod.start("driver")
        register(api, node, pod.socket)
    deployment = installed["Deployment", "csi-provisioner"]
    assert deployment["spec"]["replicas"] == 2
    first, second = (Pod(cluster, workspace, deployment, name) for name in ("first", "second"))
    first.start("driver")
    leader = first.start("csi-provisioner")

    install(api, "examples")
    for replica in (0, 1):
        node, volume = placed(api, f"local-{replica}")
        assert volume == [{NODE: [node]}]
        node, volume = placed(api, f"zonal-{replica}")
        assert volume == [{DRIVER_ZONE: [node]}]
        node, volume = placed(api, f"zone-and-rack-{replica}")
        assert volume == [{DRIVER_ZONE: [node], RACK: ["rack-1"]}]
    assert sorted(zone for term in placed(api, "regional-0")[1] for zone in term[DRIVER_ZONE]) == ["n1", "n2"]

    second.start("driver")
    second.start("csi-provisioner")
    eventually(lambda: probes_pass(first) and probes_pass(second))
    assert leader.stop() == 0
    delete_workloads(api)
    assert refused(cluster) == set()


def test_the_per_node_overlay_makes_each_volume_on_its_pods_node(
    cluster, api, workspace, controller_manager, scheduler
):
    installed = install(api, "overlays/per-node")
    assert ("Deployment", "csi-provisioner") not in installed
    daemons, pods = installed["DaemonSet", "csi-mock-node"], {}
    for node in ("n1", "n2"):
        pod = pods[node] = Pod(cluster, workspace, daemons, f"daemon-{node}", node)
        api.create(named("Pod", f"daemon-{node}", NAMESPACE, spec=pod.spec | {"nodeName": node}))
        pod.start("driver")
        register(api, node, pod.socket)
        pod.start("csi-provisioner")

    for obj in yaml.safe_load_all((DEPLOY / "examples/local.yaml").read_text()):
        api.apply(obj)
    for replica in (0, 1):
        node, volume = placed(api, f"local-{replica}")
        assert volume == [{NODE: [node]}]
        claim = api.get("PersistentVolumeClaim", f"data-local-{replica}")
        assert claim["spec"]["volumeName"] in (pods[node].folder / "disks.json").read_text()
        assert probes_pass(pods[node])
    capacities = api.list("CSIStorageCapacity", NAMESPACE)
    assert sorted(each["metadata"]["ownerReferences"][0]["name"] for each in capacities) == ["daemon-n1", "daemon-n2"]

    delete_workloads(api)
    assert not any("pvc-" in (pod.folder / "disks.json").read_text() for pod in pods.values())
    assert refused(cluster) == set()
