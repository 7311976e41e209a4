"""doctor on a live cluster, with a real driver and the sidecar's real journal."""

import asyncio
import itertools
import time

import pytest

from provisioner.devcluster import objects, permissions
from provisioner.devcluster.objects import APPS, CSI, named
from provisioner.diagnose.doctor.rbac import Account
from provisioner.diagnose.state import disks
from provisioner.diagnose.state.cluster_state import ClusterState
from provisioner.diagnose.state.kinds import RBAC, Wanted
from provisioner.diagnose.state.live import read_cluster
from provisioner.errors import UsageError
from provisioner.kube import config
from provisioner.kube.api import resources
from tests.harness import eventually, handed_claim
from tests.unit.diagnose.running import run, saved
from tests.unit.diagnose.scenes import controller, volume

ACCOUNT = f"system:serviceaccount:{CSI}:provisioner"


def findings(ran, check):
    return [one for one in ran.json["findings"] if one["check"] == check]


def test_a_deployment_in_the_cluster_or_in_a_file_is_checked_against_the_live_roles(api, cluster, tmp_path):
    for obj in permissions.stock(ACCOUNT, [("persistentvolumes", "delete")]):
        api.create(
            obj
            | {"metadata": obj["metadata"] | {"name": "theirs"}}
            | ({"roleRef": obj["roleRef"] | {"name": "theirs"}} if "roleRef" in obj else {})
        )
    api.create(controller("--leader-election"))
    where = ["--kubeconfig", cluster.kubeconfig(), "-o", "json"]
    for given in (["deployment/controller", "-n", CSI], [], ["-f", saved(tmp_path, [controller(name="next")])]):
        ran = run("doctor", *given, *where)
        [finding] = ran.json["findings"]
        assert ran.status == 1 and "may not delete persistentvolumes" in finding["message"]

    ran = run("doctor", "-f", tmp_path, "--kubeconfig", cluster.kubeconfig("sidecar"), "-o", "json")
    assert (ran.status, ran.json["sidecars"][0]["permissionsOk"]) == (0, None)
    assert any("list clusterroles" in note for note in ran.json["notes"])


def test_permissions_are_read_as_the_api_server_reads_them(api, cluster):
    def grant(name, namespace, role_kind, subject, **rule):
        api.create(named(role_kind, name, namespace if role_kind == "Role" else None, rules=[rule]))
        kind = "RoleBinding" if namespace else "ClusterRoleBinding"
        api.create(named(kind, name, namespace, roleRef={"kind": role_kind, "name": name}, subjects=[subject]))

    own, group = (
        {"kind": "ServiceAccount", "name": "provisioner"},
        {"kind": "Group", "name": f"system:serviceaccounts:{CSI}"},
    )
    grant("a", CSI, "Role", own, apiGroups=["*"], resources=["leases"], verbs=["*"])
    grant("b", APPS, "Role", own, apiGroups=[""], resources=["*"], verbs=["list"])
    grant("c", APPS, "ClusterRole", group, apiGroups=[""], resources=["pods", "nodes"], verbs=["get"])
    grant(
        "d",
        None,
        "ClusterRole",
        own | {"namespace": CSI},
        apiGroups=[""],
        resources=["secrets"],
        verbs=["get"],
        resourceNames=["one"],
    )
    grant(
        "e",
        None,
        "ClusterRole",
        {"kind": "User", "name": ACCOUNT},
        apiGroups=[""],
        resources=["nodes", "csinodes"],
        verbs=["list"],
    )
    snapshot = ClusterState(time.time())
    asyncio.run(read_cluster(config.for_command(str(cluster.kubeconfig())), snapshot, map(Wanted, RBAC)))
    account = Account(snapshot, CSI, "provisioner")

    def server_allows(verb, resource, namespace, name):
        asked = {"verb": verb, "resource": resource.plural, "namespace": namespace, "name": name}
        spec = {
            "user": ACCOUNT,
            "groups": ["system:authenticated", "system:serviceaccounts", group["name"]],
            "resourceAttributes": asked | {"group": resource.api_version.rpartition("/")[0]},
        }
        return api.request("POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", {"spec": spec})["status"][
            "allowed"
        ]

    eventually(lambda: server_allows("list", resources.NODES, "", ""))
    kinds = (resources.LEASES, resources.PODS, resources.SECRETS, resources.NODES, resources.CSI_NODES)
    for question in itertools.product(("get", "list"), kinds, ("", CSI, APPS), ("", "one")):
        assert account.may(*question) == server_allows(*question), question


def test_disks_without_a_pv_are_listed_and_none_is_deleted(api, cluster, driver, start_driver):
    driver.add_disk("disk-kept")
    api.create_all([volume("kept"), volume("foreign", driver="other.example.com")])
    where = ["--kubeconfig", cluster.kubeconfig(), "-o", "json"]
    tidy = run("doctor", "--csi-address", driver.socket, "--kubeconfig", cluster.kubeconfig())
    assert f"✓ Checked 1 disk of {objects.DRIVER}, and found a PV for each." in tidy.out

    for name in ("lost-1", "disk-foreign", "lost-2", "lost-3"):
        driver.add_disk(name)
    ran = run("doctor", "--csi-address", driver.socket, *where)
    assert ran.json["disks"] == [{"driver": objects.DRIVER, "checked": 5, "withoutPv": 4}]
    assert ran.status == 1
    assert findings(ran, "disk")[0]["objects"] == ["disk/disk-foreign", "disk/lost-1", "disk/lost-2", "disk/lost-3"]
    assert len(driver.disks()) == 5 and not driver.calls("DeleteVolume")

    blind = run("doctor", "--csi-address", driver.socket, "--kubeconfig", cluster.kubeconfig("nobody"), "-o", "json")
    assert not findings(blind, "disk") and any("not compared" in note for note in blind.json["notes"])
    assert blind.json["disks"] == []

    mute = start_driver(capabilities={"CREATE_DELETE_VOLUME"})
    unlisted = run("doctor", "--csi-address", mute.socket, *where).json
    assert unlisted["disks"] == [] and any("LIST_VOLUMES" in note for note in unlisted["notes"])

    with pytest.raises(UsageError, match="No driver is ready"):
        asyncio.run(disks.list_driver_disks(f"{driver.socket}.no", connect_seconds=0.2))


def test_an_entry_that_a_dead_sidecar_left_is_listed_as_stuck(api, cluster, driver, start_sidecar):
    api.create_all([*objects.zonal_nodes("a"), objects.storage_class("fast")])
    held, sidecar = driver.hold("CreateVolume"), start_sidecar(driver)
    api.create(handed_claim("data", "fast", "a-1"))
    [request] = held.wait()
    sidecar.kill()
    api.delete("PersistentVolumeClaim", "data")

    ran = run("doctor", "--kubeconfig", cluster.kubeconfig(), "-o", "json")
    [finding] = findings(ran, "journal")
    assert ran.status == 1 and f"volume {request.name} of claim apps/data is stuck" in finding["message"]
