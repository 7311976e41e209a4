"""The sidecar as a process: arguments, credentials, its HTTP endpoint and its log."""

import json
import shutil
import socket
import sys

import pytest

from provisioner.devcluster import objects
from provisioner.devcluster.objects import CSI, DRIVER, DRIVER_ZONE
from provisioner.kube import config
from provisioner.kube.api import resources
from provisioner.kube.client import Client, Json
from provisioner.kube.errors import ApiError
from tests.harness import affinity, eventually, release, wait_for_volume
from tests.harness.asking import claim_with_class, refusal

# Prints the first line of a file as its token, and drops that line if there is another.
PLUGIN = """
import json, os, pathlib
file = pathlib.Path(os.environ["TOKENS"])
first, *rest = file.read_text().split()
file.write_text("\\n".join(rest or [first]))
version = "client.authentication.k8s.io/v1"
print(json.dumps({"apiVersion": version, "kind": "ExecCredential", "status": {"token": first}}))
"""


def token_user(cluster, folder):
    (folder / "token").write_text(cluster.tokens["sidecar"] + "\n")
    return {"tokenFile": str(folder / "token")}


def certificate_user(cluster, folder):
    return cluster.certificate_user("sidecar")


def plugin_user(cluster, folder):
    (folder / "tokens").write_text(f"expired-token {cluster.tokens['sidecar']}")
    env = [{"name": "TOKENS", "value": str(folder / "tokens")}]
    return {"exec": {"command": sys.executable, "args": ["-c", PLUGIN], "env": env}}


@pytest.mark.parametrize(
    ("user", "arguments", "prefix"),
    [
        pytest.param(
            token_user,
            "--leader-election=true --leader-election-namespace csi --timeout 2m30s -v=5 --extra-create-metadata "
            "--feature-gates=Topology=true,HonorPVReclaimPolicy=true --default-fstype=xfs --kube-api-qps=12.5",
            "pvc-",
            id="a cloud disk's flags, with a token file",
        ),
        pytest.param(
            certificate_user,
            "--volume-name-prefix=lun --volume-name-uuid-length=20 --worker-threads=1 --strict-topology true "
            "--immediate-topology=false --logtostderr --stderrthreshold=INFO --automaxprocs --retry-interval-max=1h",
            "lun-",
            id="a storage array's flags, with a client certificate",
        ),
        pytest.param(
            plugin_user,
            "--enable-capacity --capacity-ownerref-level=-1 --capacity-poll-interval=30s --v 3 "
            "--metrics-address=127.0.0.1:0 --controller-publish-readonly=false",
            "pvc-",
            id="a volume manager's flags, with a plugin whose first token is refused",
        ),
    ],
)
def test_it_provisions_with(user, arguments, prefix, api, cluster, workspace, driver, start_sidecar):
    api.create_all(objects.zonal_nodes("ab"))
    kubeconfig = cluster.kubeconfig(user(cluster, workspace.folder))
    sidecar = start_sidecar(f"unix://{driver.socket}", *arguments.split(), kubeconfig=kubeconfig)

    pv = wait_for_volume(api, claim_with_class(api, "data", "b-1"))
    assert pv["metadata"]["name"].startswith(prefix) and affinity(pv) == [{DRIVER_ZONE: ["b"]}]
    assert sidecar.stop() == 0
    assert "Traceback" not in sidecar.log and cluster.tokens["sidecar"] not in sidecar.log


async def test_a_pods_token_is_read_again_when_it_is_refused(api, cluster, tmp_path, monkeypatch):
    api.create(objects.named("ServiceAccount", "provisioner", CSI))
    account = f"system:serviceaccount:{CSI}:provisioner"
    shutil.copy(cluster.authority.certificate, tmp_path / "ca.crt")
    (tmp_path / "token").write_text("expired-token")
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(cluster.port))
    monkeypatch.setenv("POD_NAMESPACE", CSI)
    reviews = resources.Resource("authentication.k8s.io/v1", "SelfSubjectReview", "selfsubjectreviews")

    async with Client(config.in_cluster(tmp_path), fence=None) as client:
        with pytest.raises(ApiError) as refused:
            await client.create(reviews, Json, {})
        assert refused.value.status == 401
        (tmp_path / "token").write_text(cluster.service_account_token("provisioner", CSI))
        assert (await client.create(reviews, Json, {}))["status"]["userInfo"]["username"] == account


def test_health_is_served_before_the_driver_is_there_and_metrics_and_json_logs_follow_the_work(
    api, start_driver, start_sidecar
):
    driver = start_driver(topology=False)
    driver.stop()
    sidecar = start_sidecar(driver, "--logging-format=json", "-v=2", "--leader-election")
    eventually(lambda: sidecar.http("/healthz") == (200, "ok"))
    sidecar.wait_for_log(f"Waiting for the driver at {driver.socket}")
    assert (sidecar.http("/healthz/leader-election")[0], sidecar.http("/other")[0]) == (200, 404)
    assert sidecar.http("/readyz") == (503, f"No driver is ready at {driver.socket}")
    assert sidecar.metric("csi_provisioner_driver_connected") == 0

    driver.start()
    claim = claim_with_class(api, "fast")
    release(api, claim, wait_for_volume(api, claim))
    refusal(api, claim_with_class(api, "broken", parameters={"scope": 'two\nlines "quoted"'}), "INVALID_ARGUMENT")
    eventually(lambda: sidecar.metric("controller_persistentvolume_delete_total", **{"class": "fast"}) == 1)

    assert sidecar.http("/readyz") == (200, "ok")
    calls = {"driver_name": DRIVER, "method_name": "/csi.v1.Controller/CreateVolume"}
    for name, labels in [
        ("csi_sidecar_operations_seconds_count", {**calls, "grpc_status_code": "OK"}),
        ("csi_sidecar_operations_seconds_count", {**calls, "grpc_status_code": "InvalidArgument"}),
        ("controller_persistentvolumeclaim_provision_total", {"class": "fast"}),
        ("controller_persistentvolumeclaim_provision_duration_seconds_count", {"class": "fast"}),
        ("controller_persistentvolumeclaim_provision_failed_total", {"class": "broken"}),
        ("csi_provisioner_driver_connected", {}),
        ("workqueue_adds_total", {"name": "claims"}),
        ("leader_election_master_status", {"name": "mock-csi-example-com"}),
    ]:
        assert sidecar.metric(name, **labels) >= 1, (name, labels)
    assert sidecar.stop() == 0
    lines = [json.loads(line) for line in sidecar.log.splitlines()]
    assert all({"ts", "caller", "msg"} <= line.keys() for line in lines)
    assert any(line["msg"].startswith("Provisioned pvc-") for line in lines)


def test_what_cannot_work_ends_the_process_with_one_message_that_names_it(workspace, driver, start_sidecar):
    file = workspace.folder / "file"
    file.write_text("clusters: [")

    def start(address, *args, **options):
        return start_sidecar(address, "--http-endpoint=", *args, **options)

    with socket.create_server(("127.0.0.1", 0)) as taken:
        started = {
            "Did you mean --leader-election?": start(driver, "--leader-elect"),
            f"The kubeconfig {file} is not valid": start(driver, kubeconfig=file),
            "exists, but is not a socket": start(file),
            "NODE_NAME is not set": start(driver, "--node-deployment"),
            "Add --topology-key-map=rack=LABEL": start(driver, "--topology-value-map=rack:1=a"),
            "Cannot listen on": start(driver, f"--http-endpoint=127.0.0.1:{taken.getsockname()[1]}"),
        }
        for text, sidecar in started.items():
            assert sidecar.wait(60) == 2
            assert text in sidecar.log.splitlines()[-1] and "Traceback" not in sidecar.log
