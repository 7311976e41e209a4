"""What doctor tells people to do about a PV, and that following it loses no data."""

import pytest

from provisioner.devcluster import objects, permissions
from provisioner.devcluster.objects import CSI, DRIVER, DRIVER_ZONE, HOSTNAME, ZONE, node
from provisioner.kube.api.types import PROVISIONED_BY
from provisioner.topology.original import ORIGINAL_TOPOLOGY
from provisioner.volumes.repairs import HELD, REPAIR
from tests.unit.diagnose.scenes import attachment, bound, controller, expression, in_place, volume

GCE, GCE_ZONE = "pd.csi.storage.gke.io", "topology.gke.io/zone"
NODES = objects.zonal_nodes("ab", key=ZONE)
ON_GCE = objects.zonal_nodes("ab", key=GCE_ZONE, driver=GCE)
DELETE = {"persistentVolumeReclaimPolicy": "Delete"}
RETAIN_FIRST = "To keep the data, first set the reclaim policy"


def annotated(obj, annotations):
    metadata = obj["metadata"]
    return obj | {"metadata": metadata | {"annotations": metadata.get("annotations", {}) | annotations}}


def found(ran, check):
    return [one for one in ran.json["findings"] if one["check"] == check]


def translated(*more):
    where = {"nodeSelectorTerms": [{"matchExpressions": [expression(ZONE, "a"), *more]}]}
    return annotated(volume("x", where, driver=GCE), {ORIGINAL_TOPOLOGY: f'[{{"{GCE_ZONE}":"a"}}]'})


def test_a_translated_pv_without_the_guard_is_named_with_the_command_that_adds_it(ask):
    [latent] = ask([*ON_GCE, translated()], "doctor").json["findings"]
    assert (latent["check"], latent["severity"]) == ("volume-no-guard", "warning") and "--guard" in latent["wayOut"]

    bare = node("bare", {ZONE: "a"}, None)
    [acute] = found(ask([*ON_GCE, *bare, translated()], "doctor"), "volume-driver")
    assert acute["severity"] == "problem" and "node bare" in acute["message"] and "--guard" in acute["wayOut"]

    guarded = translated(expression(GCE_ZONE, operator="Exists"))
    assert ask([*ON_GCE, *bare, guarded], "doctor").json["findings"] == []
    assert ask([*ON_GCE, translated()], "doctor", f"--topology-key-map={GCE_ZONE}={ZONE}").json["findings"] == []


def test_a_key_that_the_driver_has_dropped_is_named_unless_a_person_chose_it(ask):
    upgraded = node("old", {ZONE: "a", DRIVER_ZONE: "a"}, [ZONE])
    by_hand = volume("x", in_place(DRIVER_ZONE, "a"))
    [finding] = ask([*upgraded, annotated(by_hand, {PROVISIONED_BY: DRIVER})], "doctor").json["findings"]
    assert finding["check"] == "volume-stale-key" and DRIVER_ZONE in finding["message"]
    assert ask([*upgraded, by_hand], "doctor").json["findings"] == []


def test_two_spellings_of_one_disk_are_a_problem_only_while_one_would_delete_it(ask):
    def scene(**policy):
        new = volume("new", in_place(ZONE, "a"), driver=GCE)
        new["spec"]["csi"]["volumeHandle"] = "projects/shop/zones/a/disks/db"
        return [new, volume("old", labels={ZONE: "a"}, driver=None, gcePersistentDisk={"pdName": "db"}, **policy)]

    [finding] = ask([*ON_GCE, *scene(**DELETE)], "doctor").json["findings"]
    assert finding["objects"] == ["pv/new", "pv/old"] and finding["wayOut"].startswith(f"{RETAIN_FIRST} of PV old")
    assert ask([*ON_GCE, *scene()], "doctor").json["findings"] == []


def test_a_pv_in_a_zone_without_nodes_gets_the_command_that_moves_it(ask):
    [finding] = found(ask([*NODES, *bound("data", in_place(ZONE, "z"))], "doctor"), "volume-unreachable")
    assert "csi-provisioner move pvc/data -n apps" in finding["wayOut"]


@pytest.mark.parametrize("source", [{"where": in_place(HOSTNAME, "gone")}, {"driver": None, "glusterfs": {}}])
def test_a_remedy_that_deletes_begins_with_retain_if_any_pv_of_the_finding_needs_it(ask, source):
    [finding] = ask([*NODES, volume("kept", **source), volume("risky", **source, **DELETE)], "doctor").json["findings"]
    assert finding["objects"] == ["pv/kept", "pv/risky"]
    assert finding["wayOut"].startswith(f"For pv/risky, and likewise for the others: {RETAIN_FIRST} of PV risky")


def test_a_pv_that_a_move_holds_is_not_taken_for_one_without_nodes(ask):
    moving = [annotated(obj, {REPAIR: "move"}) for obj in bound("data", in_place(HELD, "true"))]
    [finding] = ask([*NODES, *moving], "doctor").json["findings"]
    assert finding["check"] == "stuck" and "csi-provisioner move pvc/data -n apps --apply" in finding["wayOut"]


def test_the_tick_needs_the_volumes_to_be_seen_and_settled(ask):
    swap = [controller(), *permissions.stock(f"system:serviceaccount:{CSI}:provisioner")]
    sound = [*swap, *NODES, *bound("data", in_place(ZONE, "a")), objects.pod("idle")]
    assert ask(sound, "doctor").json["confirmed"]

    unseen = ask([*swap, *NODES], "doctor")
    assert not unseen.json["confirmed"] and "PersistentVolumes" in " ".join(unseen.json["notes"])

    unsettled = ask([*sound, attachment("pv-data", "elm", attached=True)], "doctor")
    assert not unsettled.json["confirmed"] and "node elm" in str(unsettled.json["findings"])
