import csv

import pytest

from provisioner.devcluster import objects
from provisioner.devcluster.objects import APPS, DRIVER_ZONE, HOSTNAME, ZONE
from provisioner.volumes.repairs import REPAIR
from tests.unit.diagnose.running import run, saved
from tests.unit.diagnose.scenes import bound, in_place, volume

GIB = 1 << 30
VOLUMES = [
    *bound("used", in_place(ZONE, "a")),
    *bound("awaited", in_place(DRIVER_ZONE, "b")),
    *bound("batch", in_place(HOSTNAME, "b-1")),
    volume("former", labels={ZONE: "a__b"}, phase="Released", size="3Gi", claimRef={"namespace": APPS, "name": "used"}),
    volume("reserved", phase="Available", claimRef={"namespace": "other", "name": "later"}),
    volume("spare", phase="Available", size="5G"),
]
PODS = [
    objects.pod("web", ["used"], nodeName="a-1") | {"status": {"phase": "Running"}},
    objects.pod("waiting", ["awaited"]),
    objects.pod("job", ["batch"], nodeName="b-1") | {"status": {"phase": "Succeeded"}},
]
CLUSTER = [*objects.zonal_nodes("ab"), *VOLUMES, *PODS]


@pytest.fixture
def volumes(tmp_path):
    return lambda scene, *args: run("volumes", "-f", saved(tmp_path, scene), *args)


def names(ran):
    return [row["name"] for row in ran.json["volumes"]]


def test_each_pv_has_its_state_claim_zones_and_size(volumes):
    ran = volumes(CLUSTER, "-o", "json")
    assert ran.status == 0
    assert {row["name"]: (row["state"], row["claim"], row["zones"], row["pods"]) for row in ran.json["volumes"]} == {
        "pv-used": ("in-use", "apps/used", ["a"], ["web"]),
        "pv-awaited": ("in-use", "apps/awaited", ["b"], ["waiting"]),
        "pv-batch": ("unmounted", "apps/batch", ["b"], []),
        "former": ("released", "apps/used", ["a", "b"], []),
        "reserved": ("available", "other/later", [], []),
        "spare": ("available", "", [], []),
    }
    assert ran.json["totals"]["all"] == {"volumes": 6, "bytes": 7 * GIB + 5 * 10**9}


def test_a_namespace_and_unused_narrow_the_list_and_its_totals(volumes):
    ran = volumes(CLUSTER, "-n", APPS, "--unused")
    assert [line.split()[0] for line in ran.out.splitlines()[:3]] == ["NAME", "former", "pv-batch"]
    assert "2 PVs, 4Gi" in ran.out and "2 more PVs" in ran.out


def test_without_pods_no_bound_pv_is_called_unused(volumes):
    ran = volumes(VOLUMES, "--unused", "-o", "json")
    assert (ran.status, names(ran)) == (1, ["former", "reserved", "spare"])
    assert "hold no Pod" in ran.json["notes"][0]
    assert volumes(VOLUMES, "-o", "json").json["totals"]["unknown"]["volumes"] == 3


def test_a_pv_in_the_middle_of_a_move_is_not_unused(volumes):
    claim, held = bound("moving")
    held["metadata"]["annotations"] = {REPAIR: "move"}
    assert "pv-moving" not in names(volumes([*CLUSTER, claim, held], "--unused", "-o", "json"))
    assert "csi-provisioner move pvc/moving -n apps --apply" in volumes([*CLUSTER, claim, held]).out


def test_a_dump_without_pvs_is_not_an_empty_list(volumes):
    ran = volumes(PODS)
    assert ran.status == 2 and "kubectl get persistentvolumes" in ran.err


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1", "\r=1", 'a,"b"\n=c'])
def test_users_text_stays_text_in_a_spreadsheet(volumes, text):
    [row] = csv.DictReader(volumes([volume("v", storageClassName=text)], "-o", "csv").out.splitlines())
    assert (row["name"], row["bytes"]) == ("v", str(GIB))
    assert row["storageClass"].lstrip()[0] not in "=+-@" and row["storageClass"].endswith(text[-1])
