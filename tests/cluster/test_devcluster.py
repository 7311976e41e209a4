"""The local control plane, and the harness that other tests trust."""

import http.client
import json
import ssl

import pytest

from provisioner.devcluster import objects
from provisioner.devcluster.client import RequestFailed
from provisioner.devcluster.objects import DRIVER_ZONE, ZONE, named
from tests.harness import MAP_ZONE, affinity, eventually, handed_claim, release, stays, wait_for_volume

WHO_AM_I = {"kind": "SelfSubjectReview", "metadata": {}}


def refusal(call, *args):
    with pytest.raises(RequestFailed) as caught:
        call(*args)
    return caught.value.status


def test_a_volume_lives_as_long_as_its_claim(api, driver, start_sidecar):
    api.create_all([*objects.zonal_nodes(["a", "b"]), objects.storage_class("fast")])
    start_sidecar(driver, "--strict-topology", MAP_ZONE)
    claim = api.create(handed_claim("data", "fast", node="b-1"))

    pv = wait_for_volume(api, claim)
    [request] = driver.calls("CreateVolume")
    assert request.accessibility_requirements.preferred[0].segments == {DRIVER_ZONE: "b"}
    assert affinity(pv) == [{ZONE: ["b"]}]

    release(api, claim, pv)
    eventually(lambda: not driver.disks())


def test_a_stateful_set_is_placed_and_its_pods_go_at_once(api, controller_manager, scheduler):
    api.create_all([*objects.zonal_nodes(["a"]), objects.storage_class("fast"), objects.stateful_set("web", "fast", 1)])
    handed = {objects.SELECTED_NODE: "a-1", objects.PROVISIONER: objects.DRIVER}.items()
    api.wait("PersistentVolumeClaim", "data-web-0", lambda claim: handed <= claim["metadata"]["annotations"].items())

    api.create(objects.pod("lone"))
    api.wait("Pod", "lone", lambda pod: pod["spec"]["nodeName"] == "a-1")
    api.delete("Pod", "lone")
    assert api.get("Pod", "lone") is None


def test_a_reset_leaves_nothing_of_the_test_before(_shared_plane, cluster, api, crds, permissions, controller_manager):
    held = {"finalizers": ["example.com/hold"]}
    crds.install()
    api.create(named("Namespace", "other"))
    api.create(objects.claim("held", "fast", namespace="other", metadata=held))
    api.create(named("VolumeSnapshot", "held", metadata=held, status={"readyToUse": True}))
    api.create(objects.stateful_set("web", "fast", 2))
    api.wait("Pod", "web-1")
    permissions.withhold("nodes")

    _shared_plane.reset(wanted=["controller_manager"])

    kinds = ("PersistentVolumeClaim", "Pod", "StatefulSet", "CustomResourceDefinition")
    stays(lambda: not any(api.list(kind) for kind in kinds), 0.3)
    assert api.get("Namespace", "other") is None
    assert cluster.client(cluster.tokens["sidecar"]).list("Node") == []
    assert controller_manager.running
    _shared_plane.reset(wanted=[])
    assert not controller_manager.running


def test_a_withheld_permission_is_refused_and_audited_until_it_is_restored(cluster, permissions):
    sidecar = cluster.client(cluster.tokens["sidecar"])
    permissions.withhold("nodes", "list")
    assert refusal(sidecar.list, "Node") == 403
    assert sidecar.get("Node", "a-1") is None
    permissions.restore()
    assert sidecar.list("Node") == []
    expected = [("list", 403), ("get", 404), ("list", 200)]
    eventually(lambda: [(r.verb, r.status) for r in cluster.requests() if r.resource == "nodes"] == expected)


def test_custom_kinds_come_and_go(api, crds):
    crds.install("VolumeSnapshot")
    api.create(named("VolumeSnapshot", "nightly", status={"readyToUse": True}))
    assert api.get("VolumeSnapshot", "nightly")["status"] == {"readyToUse": True}
    crds.remove("VolumeSnapshot")
    assert refusal(api.list, "VolumeSnapshot") == 404


def test_a_service_account_token_names_its_account(cluster, api):
    api.create(named("ServiceAccount", "robot", "csi"))
    robot = cluster.client(cluster.service_account_token("robot", "csi"))
    assert robot.create(WHO_AM_I)["status"]["userInfo"]["username"] == "system:serviceaccount:csi:robot"
    assert refusal(robot.list, "Secret") == 403


def test_a_client_certificate_names_its_user_and_groups(cluster):
    user = cluster.certificate_user("operator", ["storage"])
    tls = ssl.create_default_context(cafile=cluster.authority.certificate)
    tls.verify_flags |= ssl.VERIFY_X509_STRICT
    tls.load_cert_chain(user["client-certificate"], user["client-key"])
    connection = http.client.HTTPSConnection("127.0.0.1", cluster.port, context=tls)
    connection.request("POST", cluster.api.path("SelfSubjectReview"), "{}", {"Content-Type": "application/json"})
    seen = json.load(connection.getresponse())["status"]["userInfo"]
    connection.close()
    assert seen["username"] == "operator"
    assert "storage" in seen["groups"]
