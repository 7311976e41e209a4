"""The real API server calls the webhook over TLS, and the real scheduler acts on the result."""

import http.client
import json
import socket

import pytest
from csi_provisioner_drivers.mock import Fault
from grpc import StatusCode

from provisioner.devcluster import objects
from provisioner.devcluster.objects import DRIVER_ZONE, HOSTNAME, ZONE
from provisioner.labelling.webhook.registration import served_condition
from provisioner.topology.intree import PLUGINS
from tests.harness import MAP_ZONE, affinity, eventually, run_cli
from tests.harness.labelling import (
    BETA_ZONE,
    CONFIGURATION,
    REGION,
    WEBHOOK,
    Webhook,
    build,
    labels_of,
    node_of,
    refusal,
    volume,
)

GCE, GCE_ZONE = "pd.csi.storage.gke.io", "topology.gke.io/zone"
CINDER, CINDER_ZONE = "cinder.csi.openstack.org", "topology.cinder.csi.openstack.org/zone"
NFS = {"nfs": {"server": "files.example.com", "path": "/"}}


@pytest.fixture
def webhook(cluster, workspace):
    made = Webhook(cluster, workspace)
    yield made
    assert made.forbidden() == []


@pytest.fixture
def served(api, webhook, driver):
    """Zones a, b and c, with a disk `in-b` and a regional one, `in-a-b`."""
    for zone in "abc":
        api.create_all(objects.node(f"{zone}-1", {ZONE: zone, DRIVER_ZONE: zone, REGION: "r1"}, [DRIVER_ZONE]))
    driver.add_disk("in-b", segments=[{DRIVER_ZONE: "b"}])
    driver.add_disk("in-a-b", segments=[{DRIVER_ZONE: "a"}, {DRIVER_ZONE: "b"}])
    return lambda *args: webhook.start(f"--csi-address={driver.socket}", MAP_ZONE, *args)


def post(webhook, body, path="/mutate"):
    connection = http.client.HTTPSConnection("127.0.0.1", webhook.port, context=webhook.tls(), timeout=20)
    connection.request("POST", path, body, {"Content-Type": "application/json"})
    reply = connection.getresponse()
    answer = reply.status, reply.read()
    connection.close()
    return answer


def review(webhook, pv, operation="CREATE"):
    request = {"uid": "1", "kind": {"kind": pv["kind"]}, "operation": operation, "object": pv}
    status, body = post(webhook, json.dumps({"kind": "AdmissionReview", "request": request}))
    assert status == 200
    return json.loads(body)["response"]


def test_a_pod_goes_to_the_zone_of_its_hand_made_volume(api, webhook, served, driver, controller_manager, scheduler):
    running = served()
    for zone in "abc":
        driver.add_disk(f"disk-{zone}", segments=[{DRIVER_ZONE: zone}])
        pv = api.create(volume(f"disk-{zone}", labels={"team": "db"}))
        assert labels_of(pv) == {"team": "db", ZONE: zone, REGION: "r1"}
        assert affinity(pv) == [{ZONE: [zone]}]
        assert json.loads(pv["metadata"]["annotations"]["csi-provisioner/accessible-topology"]) == [{DRIVER_ZONE: zone}]
        assert review(webhook, pv) == {"uid": "1", "allowed": True}
        api.create_all([objects.claim(zone, "", volumeName=f"disk-{zone}"), objects.pod(zone, [zone])])
    assert [node_of(api, zone) for zone in "abc"] == ["a-1", "b-1", "c-1"]
    assert running.stop() == 0
    assert "Traceback" not in running.log


def test_affinity_is_narrowed_and_contradictions_are_refused(api, served):
    served()
    regional = api.create(volume("regional", "in-a-b"))
    assert (labels_of(regional)[ZONE], affinity(regional)) == ("a__b", [{ZONE: ["a"]}, {ZONE: ["b"]}])
    wide = volume("wide", "in-b", terms=[{ZONE: ["a", "b"], "disk": ["ssd"]}, {ZONE: ["c"]}])
    assert affinity(api.create(wide)) == [{ZONE: ["b"], "disk": ["ssd"]}]
    assert affinity(api.create(volume("narrow", "in-a-b", terms=[{ZONE: ["a"]}]))) == [{ZONE: ["a"]}]

    assert "The disk gone does not exist" in refusal(api, volume("gone"))
    for key, value in ((ZONE, "a"), (BETA_ZONE, "a"), (ZONE, "a__b"), (REGION, "r2")):
        assert f"label {key}={value} contradicts" in refusal(api, volume("bad", "in-b", labels={key: value}))
    for term in ({ZONE: ["a"]}, {DRIVER_ZONE: ["a"]}, {REGION: ["r2"]}, {HOSTNAME: ["a-1"]}):
        text = refusal(api, volume("bad", "in-b", terms=[term]))
        assert f"affinity contradicts the place of its disk, which is in {ZONE}=b" in text


def test_a_provider_that_is_down_gives_a_refusal_before_the_api_server_gives_up(api, webhook, served, driver):
    served("--timeout=1m")
    api.patch(CONFIGURATION, WEBHOOK, [{"op": "replace", "path": "/webhooks/0/timeoutSeconds", "value": 1}])
    driver.config.faults.append(Fault("ControllerGetVolume", StatusCode.INTERNAL, times=1))
    assert "is down or unavailable" in refusal(api, volume("in-b"))
    hold = driver.hold("ControllerGetVolume")
    assert "did not answer within 0.8 s" in refusal(api, volume("in-b"))
    hold.release()
    driver.stop()
    assert "is down or unavailable" in refusal(api, volume("in-b"))
    driver.start()
    webhook.wait_until_called()
    assert affinity(api.create(volume("in-b"))) == [{ZONE: ["b"]}]


def test_a_driver_that_is_down_from_the_start_is_named_and_served_when_it_comes(webhook, driver):
    driver.stop()
    webhook.replica(f"--csi-address={driver.socket}")
    answer = review(webhook, volume("any"))
    assert not answer["allowed"]
    assert f"{driver.socket} has not answered" in answer["status"]["message"]
    driver.start()
    webhook.wait_until_called()


def test_other_volumes_are_left_alone_and_do_not_need_the_webhook(api, webhook, served, driver):
    running = served()
    others = [
        volume("nfs", source=NFS),
        volume("foreign", driver="other.example.com"),
        volume("gce", source={"gcePersistentDisk": {"pdName": "disk"}}),
        volume("provisioned", "in-b", annotations={"pv.kubernetes.io/provisioned-by": objects.DRIVER}),
    ]
    asked = len(driver.calls("ControllerGetVolume"))
    for answer in (*(review(webhook, pv) for pv in others), review(webhook, volume("in-b"), "UPDATE")):
        assert answer == {"uid": "1", "allowed": True}
    assert len(driver.calls("ControllerGetVolume")) == asked
    by_hand = api.create(volume("in-b"))

    running.kill()
    assert [affinity(api.create(pv)) for pv in others] == [[]] * len(others)
    assert api.patch("PersistentVolume", "in-b", {"metadata": {"labels": {"x": "y"}}})["spec"] == by_hand["spec"]
    assert "failed calling webhook" in refusal(api, volume("in-a-b"))


def test_the_shipped_conditions_pass_only_hand_made_ebs_volumes_before_the_webhook_ever_runs(api, webhook):
    ebs = {"awsElasticBlockStore": {"volumeID": "vol-1"}}

    def stopped(pv):
        api.delete("PersistentVolume", pv["metadata"]["name"])
        return "failed calling webhook" in refusal(api, pv)

    eventually(lambda: stopped(volume("csi", driver="ebs.csi.aws.com")))
    assert stopped(volume("in-tree", source=ebs))
    made = {"pv.kubernetes.io/provisioned-by": "ebs.csi.aws.com"}
    api.create_all([volume("a", source=NFS), volume("b"), volume("c", source=ebs, annotations=made)])
    assert webhook.configuration()["matchConditions"][1]["expression"] == served_condition(["ebs.csi.aws.com"])
    assert served_condition([plugin.driver for plugin in PLUGINS]).count("has(") == 1 + len(PLUGINS)


def test_malformed_and_oversized_requests_get_a_4xx_and_do_no_harm(api, webhook, served):
    running = served()
    wrong_types = {"request": {"uid": "1", "object": {"spec": {"csi": 5}}}}
    deep = b'{"request": {"uid": "1", "object": {"x": ' + b"[" * 100_000
    bodies = (b"", b"{", b"[]", b"{}", b"\xff\xfe", b'{"request": {"uid": "1"}}', json.dumps(wrong_types), deep)
    assert [post(webhook, body)[0] for body in bodies] == [400] * len(bodies)
    assert post(webhook, (b" " * (1 << 20) for _ in range(5)))[0] == 413
    with webhook.tls().wrap_socket(
        socket.create_connection(("127.0.0.1", webhook.port), 20), server_hostname="127.0.0.1"
    ) as raw:
        raw.sendall(b"POST /mutate HTTP/1.1\r\nHost: x\r\nContent-Length: 1000000000\r\n\r\n")
        assert raw.recv(100).startswith(b"HTTP/1.1 413")

    container = webhook.pod["containers"][0]
    for probe in (container["readinessProbe"], container["livenessProbe"]):
        connection = http.client.HTTPSConnection("127.0.0.1", webhook.port, context=webhook.tls(), timeout=20)
        connection.request("GET", probe["httpGet"]["path"])
        assert connection.getresponse().status == 200
        connection.close()
    assert affinity(api.create(volume("in-b"))) == [{ZONE: ["b"]}]
    assert "Traceback" not in running.log


@pytest.mark.parametrize("capabilities", [{"LIST_VOLUMES"}, {"GET_VOLUME"}, {"LIST_VOLUMES", "GET_VOLUME"}], ids=len)
def test_in_tree_volumes_are_found_through_their_drivers(api, webhook, start_driver, capabilities):
    a, b, c = zones = [f"us-central1-{letter}" for letter in "abc"]
    for zone in zones:
        api.create_all(objects.node(zone, {ZONE: zone, GCE_ZONE: zone, REGION: "us-central1"}, [GCE_ZONE], GCE))
    gce, cinder = (start_driver(name=name, capabilities=capabilities) for name in (GCE, CINDER))
    for number in range(600):  # More than a page.
        cinder.add_disk(f"{number:03}", segments=[{CINDER_ZONE: a}])
    # A driver that cannot list has to resolve the project itself.
    project = "shop" if "LIST_VOLUMES" in capabilities else "UNSPECIFIED"
    for name, zone in (("single", b), ("twin", a), ("twin", c)):
        gce.add_disk(f"projects/{project}/zones/{zone}/disks/{name}", segments=[{GCE_ZONE: zone}])
    gce.add_disk(f"projects/{project}/regions/us-central1/disks/regional", segments=[{GCE_ZONE: a}, {GCE_ZONE: b}])
    webhook.start(f"--csi-address={gce.socket}", f"--csi-address={cinder.socket}", driver=GCE)

    def disk(name, **labels):
        return volume(name, source={"gcePersistentDisk": {"pdName": name}}, **labels)

    assert "contradicts" in refusal(api, disk("single", labels={ZONE: a}))
    single = api.create(disk("single"))
    assert (labels_of(single), affinity(single)) == ({ZONE: b, REGION: "us-central1"}, [{ZONE: [b]}])
    regional = api.create(disk("regional"))
    assert labels_of(regional)[ZONE] == f"{a}__{b}"
    assert review(webhook, single) == review(webhook, regional) == {"uid": "1", "allowed": True}
    assert f"ambiguous: it is found in several zones ({a}, {c})" in refusal(api, disk("twin"))
    assert "contradicts" in refusal(api, disk("twin", labels={ZONE: b}))
    assert affinity(api.create(disk("twin", labels={BETA_ZONE: c}))) == [{ZONE: [c]}]
    assert "does not exist" in refusal(api, disk("gone"))
    assert affinity(api.create(volume("cinder", source={"cinder": {"volumeID": "599"}}))) == [{ZONE: [a]}]
    assert bool(cinder.calls("ListVolumes")) == ("GET_VOLUME" not in capabilities)


PLUG_IN = """
from provisioner.labelling.providers import Disk

class Acme:
    driver = "disks.acme.example"

    async def find(self, handle):
        if handle == "broken":
            raise ConnectionError("the Acme API is on fire")
        if handle == "odd":
            return [{"zone": "a"}]
        zones = {"single": ["a"], "twin": ["a", "b"]}.get(handle, [])
        return [Disk([{"topology.kubernetes.io/zone": zone}], region="r1") for zone in zones]
"""


def test_another_cloud_plugs_in_through_an_entry_point(api, webhook, tmp_path):
    (tmp_path / "acme.py").write_text(PLUG_IN)
    (info := tmp_path / "acme-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: acme\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[csi_provisioner.providers]\nacme = acme:Acme\n")
    acme = "disks.acme.example"
    webhook.start("--provider=acme", driver=acme, env={"PYTHONPATH": str(tmp_path)})

    assert labels_of(api.create(volume("single", driver=acme))) == {ZONE: "a", REGION: "r1"}
    assert "several zones (a, b)" in refusal(api, volume("twin", driver=acme))
    assert affinity(api.create(volume("twin", driver=acme, labels={ZONE: "b"}))) == [{ZONE: ["b"]}]
    assert "the Acme API is on fire" in refusal(api, volume("broken", driver=acme))
    assert "the result holds a dict, not a Disk" in refusal(api, volume("odd", driver=acme))
    assert "ebs" not in webhook.configuration()["matchConditions"][1]["expression"]


def test_a_webhook_that_could_not_work_says_why_and_ends(webhook, start_driver):
    blind = start_driver(capabilities={"CREATE_DELETE_VOLUME"})
    listen = f"--listen=127.0.0.1:{webhook.port}"
    assert "neither ControllerGetVolume nor ListVolumes" in webhook.run(
        listen, f"--csi-address={blind.socket}", status=2
    )
    assert "Installed: ec2" in webhook.run("--provider=azure", status=2)
    idle = run_cli("webhook", f"--kubeconfig={webhook.kubeconfig}", env={"AWS_DEFAULT_REGION": None})
    assert (idle.returncode, "Give --csi-address" in idle.stderr) == (2, True)


def test_the_pods_of_all_three_commands_pass_the_restricted_standard(api):
    restricted = {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
    api.create(objects.named("Namespace", "restricted", metadata=restricted))
    for folder in ("webhook", "upgrade-volumes", "upgrade-volumes-vendor-keys", "label-nodes"):
        [pod] = [obj["spec"]["template"]["spec"] for obj in build(folder) if obj["kind"] in ("Deployment", "Job")]
        [container] = api.create(objects.named("Pod", folder, "restricted", spec=pod))["spec"]["containers"]
        assert folder.startswith(container["args"][0])
        assert container["securityContext"]["readOnlyRootFilesystem"]
