"""upgrade-volumes --vendor-keys, under its shipped permissions, beside the real PV controller and a running sidecar.

The sidecar gets no flag of ours, so these tests also run beside the Go sidecar: see TEST_SIDECAR in the harness.
"""

import itertools
import json
import signal

import pytest

from provisioner.devcluster import objects
from provisioner.devcluster.objects import DRIVER_ZONE, ZONE
from provisioner.kube import config
from provisioner.kube.client import Client
from provisioner.repair.replace.manifests import for_creation
from provisioner.repair.replace.records import NAMESPACE
from provisioner.repair.replace.replacer import Replacer
from provisioner.repair.replace.waiting import Patience
from provisioner.repair.upgrade.command import Selection, UpgradeVolumes
from provisioner.repair.upgrade.render import ProgressDisplay
from provisioner.repair.upgrade.results import Status
from provisioner.topology.policy import Policy
from provisioner.volumes.repairs import REPAIR, REPAIR_STEP
from tests.harness import MAP_ZONE, affinity, bind, eventually
from tests.harness.labelling import REGION, Shipped, labels_of, node_of, volume

PV, CLAIM = "PersistentVolume", "PersistentVolumeClaim"
FINALIZERS = {"kubernetes.io/pv-protection", "external-provisioner.volume.kubernetes.io/finalizer"}
FOREIGN_FINALIZER = "external-attacher/mock-csi-example-com"
MARK = f'"{REPAIR}"'  # With its quotes, since managedFields names it too.

# Each write to a PV: its verb, what its body holds, and which such request it is. The first write without the mark is
# the try to change the affinity in place.
WRITES = {
    "mark": ("update", lambda body: MARK in body, 1),
    "delete": ("delete", lambda body: "uid" in body, 1),
    "remove": ("update", lambda body: "deletionTimestamp" in body, 1),
    "create": ("create", lambda body: True, 1),
    "settle": ("update", lambda body: MARK not in body, 2),
}
# Where a run is killed, and what the cluster shows then.
KILL_POINTS = {
    "before-mark": None,
    "after-mark": "original",
    "before-delete": "original",
    "after-delete": "Terminating",
    "after-remove": "Missing",
    "after-create": "new",
    "before-settle": "new",
    "after-settle": None,
}


@pytest.fixture
def command(cluster):
    made = Shipped(cluster, "upgrade-volumes", "upgrade-volumes-vendor-keys")
    yield made
    assert made.forbidden() == []


@pytest.fixture
def convert(command):
    """The flags that carry a conversion out."""
    assert command.args[1:] == ["--vendor-keys"]
    return ["--vendor-keys", "--apply", MAP_ZONE]


@pytest.fixture
def provision(api, driver, start_sidecar, controller_manager):
    """Makes Bound claims of these names in zone b, and returns their PVs by the claims' names."""
    api.create_all([*objects.zonal_nodes(["a", "b"]), objects.storage_class("fast")])
    start_sidecar(driver)

    def make(*names):
        api.create_all(objects.claim(name, "fast", node="b-1", driver=objects.DRIVER) for name in names)
        volumes = {}
        for name in names:
            pv_name = api.wait(CLAIM, name, lambda claim: claim["status"]["phase"] == "Bound")["spec"]["volumeName"]
            pv = api.wait(PV, pv_name, lambda pv: set(pv["metadata"].get("finalizers", ())) == FINALIZERS)
            finalizers = [*pv["metadata"]["finalizers"], FOREIGN_FINALIZER]
            volumes[name] = api.patch(PV, pv_name, {"metadata": {"finalizers": finalizers, "labels": {"for": name}}})
        return volumes

    return make


def name_of(pv):
    return pv["metadata"]["name"]


def state_of(api, old):
    pv = api.get(PV, name_of(old))
    if pv is None:
        return "Missing"
    if "deletionTimestamp" in pv["metadata"]:
        return "Terminating"
    return pv["metadata"].get("annotations", {}).get(REPAIR_STEP)


def is_write(api, pv, write):
    """For the proxy: matches that one request of this PV's conversion, and any repeat of it."""
    _, fits, position = WRITES[write]
    seen = itertools.count(1)

    def matches(call):
        if name_of(pv) not in call.name + call.body or not fits(call.body):
            return False
        is_dry_run = write == "create" and api.get(PV, name_of(pv))
        return not is_dry_run and next(seen) >= position

    return matches


def essentials(pv):
    metadata = pv["metadata"]
    return pv["spec"], labels_of(pv), metadata["annotations"], set(metadata["finalizers"])


def assert_unchanged(api, old):
    now = api.get(PV, name_of(old))
    assert (now["metadata"]["uid"], essentials(now)) == (old["metadata"]["uid"], essentials(old))


def assert_converted(api, old):
    new = api.get(PV, name_of(old))
    spec, labels, annotations, finalizers = essentials(old)
    assert (affinity(old), affinity(new)) == ([{DRIVER_ZONE: ["b"]}], [{ZONE: ["b"]}])
    assert essentials(new) == (
        spec | {"nodeAffinity": new["spec"]["nodeAffinity"]},
        labels | {ZONE: "b"},
        annotations | {"csi-provisioner/accessible-topology": f'[{{"{DRIVER_ZONE}":"b"}}]'},
        finalizers,
    )
    claim = api.get(CLAIM, spec["claimRef"]["name"])
    assert claim["status"]["phase"] == new["status"]["phase"] == "Bound"
    assert not {REPAIR, REPAIR_STEP} & set(claim["metadata"]["annotations"])


def assert_only_a_deleted_claim_loses_its_disk(api, driver, pv):
    """That this disk goes shows that the sidecar was there to delete the others."""
    disks = len(driver.disks())
    api.delete(CLAIM, pv["spec"]["claimRef"]["name"])
    eventually(lambda: len(driver.disks()) == disks - 1)
    assert {call.volume_id for call in driver.calls("DeleteVolume")} == {pv["spec"]["csi"]["volumeHandle"]}


def attachment(pv):
    spec = {"attacher": objects.DRIVER, "nodeName": "b-1", "source": {"persistentVolumeName": name_of(pv)}}
    return objects.named("VolumeAttachment", name_of(pv), spec=spec)


def kill_at_each_point(api, command, proxy, workspace, flags, volumes):
    """One run, in which each PV gets as far as the point that its claim is named after. A second is refused."""
    direct = command.kubeconfig
    command.go_through(proxy)
    rules = []
    for point, pv in volumes.items():
        side, write = point.split("-")
        rules.append(
            proxy.hold(WRITES[write][0], "persistentvolumes", when=is_write(api, pv, write), after=side == "after")
        )
    running = command.child(workspace, *flags)
    for rule in rules:
        rule.wait()
    command.kubeconfig = direct
    assert "Another command is changing PVs: upgrade-volumes on" in command.run(*flags, status=1)
    running.kill()
    for rule in rules:
        rule.drop()
    assert {point: state_of(api, pv) for point, pv in volumes.items()} == {
        point: KILL_POINTS[point] for point in volumes
    }


def groups_of(output):
    report, _ = json.JSONDecoder().raw_decode(output)
    found = {}
    for group in report["groups"]:
        found.setdefault(group["status"], []).extend(each.get("claim", each["name"]) for each in group["volumes"])
    return found


def test_it_plans_then_converts_what_is_free_and_selected(cluster, api, command, convert, provision, driver, tmp_path):
    volumes = provision("one", "two", "three", "mounted", "attached")
    api.create_all([objects.pod("db", ["mounted"], nodeName="b-1"), attachment(volumes["attached"])])
    api.create(objects.pod("done", ["one"], nodeName="b-1") | {"status": {"phase": "Succeeded"}})
    api.create(volume("spare", terms=[{DRIVER_ZONE: ["a"]}]))

    cluster.forget_requests()
    plan = command.run("--vendor-keys", MAP_ZONE)
    assert f"3 PVs to convert: {DRIVER_ZONE}=b becomes {ZONE}=b.\n  namespace apps: one (PV pvc-" in plan
    assert "; attached to b-1), mounted (PV" in plan
    assert "4 to convert, 2 in use, 0 with nothing to do. Nothing was changed: add --apply." in plan
    assert [write for write in command.writes() if write.resource == "persistentvolumes"] == []

    assert "0 to convert, 0 with" in command.run("--vendor-keys", MAP_ZONE, "-n", "default")
    named = command.run("--vendor-keys", MAP_ZONE, "-n", "apps", "pvc/two", "pv/spare", "-o", "json")
    assert sorted(groups_of(named)["to convert"]) == ["spare", "two"]
    assert "There is no claim 'tow' in namespace apps" in command.run("-n", "apps", "pvc/tow", status=2)

    convert = [*convert, f"--backup-dir={tmp_path}/backups"]
    first = groups_of(command.run(*convert, "-o", "json", "--selector=for in (one, two)", "--limit=1"))
    assert sorted(first["converted"] + first["postponed"]) == ["one", "two"]
    assert_unchanged(api, volumes["three"])
    assert "3 converted, 2 in use, 1 with nothing to do." in command.run(*convert)
    for name in ("one", "two", "three"):
        assert_converted(api, volumes[name])
    for name in ("mounted", "attached"):
        assert_unchanged(api, volumes[name])
    assert affinity(api.get(PV, "spare")) == [{ZONE: ["a"]}]

    [folder] = (tmp_path / "backups").glob(f"{name_of(volumes['one'])}_*")
    saved = {path.name: essentials(json.loads(path.read_text())) for path in folder.iterdir()}
    now = api.get(PV, name_of(volumes["one"]))
    assert saved == {"old.json": essentials(volumes["one"]), "new.json": essentials(now)}
    assert_only_a_deleted_claim_loses_its_disk(api, driver, volumes["two"])


def test_killed_between_any_two_writes_it_finishes_when_run_again(
    api, command, convert, provision, driver, proxy, workspace
):
    volumes = provision(*KILL_POINTS)
    growing = {"capacity": {"storage": "512Mi"}, "currentVolumeAttributesClassName": "gold"}
    api.patch(CLAIM, "after-remove", {"status": growing}, subresource="status")
    kill_at_each_point(api, command, proxy, workspace, convert, volumes)
    api.wait(CLAIM, "after-remove", lambda claim: claim["status"]["phase"] == "Lost")
    plan = groups_of(command.run(*(flag for flag in convert if flag != "--apply"), "-o", "json", status=1))
    assert sorted(plan["unfinished"]) == sorted(KILL_POINTS)

    assert "0 converted, 8 resumed, 0 with nothing to do." in command.run(*convert)
    assert growing.items() <= api.get(CLAIM, "after-remove")["status"].items()
    assert api.list("Secret", NAMESPACE) == []
    for pv in volumes.values():
        assert_converted(api, pv)
    assert_only_a_deleted_claim_loses_its_disk(api, driver, volumes["after-remove"])


def test_a_claim_that_is_deleted_in_mid_conversion_leaves_its_disk(
    api, command, convert, provision, driver, proxy, workspace
):
    volumes = provision(*(point for point, state in KILL_POINTS.items() if state))
    kill_at_each_point(api, command, proxy, workspace, convert, volumes)
    for name in volumes:
        api.delete(CLAIM, name)
    for name in volumes:
        api.wait_gone(CLAIM, name)

    output = command.run(*convert, status=1)
    assert f"{len(volumes)} PVs failed: The claim was deleted during the conversion" in output
    for pv in volumes.values():
        kept = api.wait(PV, name_of(pv), lambda pv: pv["status"]["phase"] == "Released")
        assert (kept["spec"]["persistentVolumeReclaimPolicy"], state_of(api, pv)) == ("Retain", None)
    assert_only_a_deleted_claim_loses_its_disk(api, driver, provision("witness")["witness"])


def test_lost_answers_and_refusals_leave_every_claim_its_volume(api, command, convert, provision, driver, proxy):
    volumes = provision(*WRITES, "refused-at-once", "refused-late")
    command.go_through(proxy)
    losses = [
        proxy.drop(verb, "persistentvolumes", when=is_write(api, volumes[write], write), after=True, times=1)
        for write, (verb, _, _) in WRITES.items()
    ]
    proxy.refuse("create", "persistentvolumes", 403, when=lambda call: "refused-at-once" in call.body)
    outcome = groups_of(command.run(*convert, "-o", "json", "--selector=for!=refused-late", status=1))
    assert outcome == {"converted": sorted(WRITES), "failed": ["refused-at-once"]}
    assert all(loss.reached for loss in losses)
    for write in WRITES:
        assert_converted(api, volumes[write])
    assert_unchanged(api, volumes["refused-at-once"])

    late = volumes["refused-late"]
    proxy.refuse("create", "persistentvolumes", 403, when=is_write(api, late, "create"), times=1)
    assert "1 failed" in command.run(*convert, "--selector=for=refused-late", status=1)
    assert essentials(api.get(PV, name_of(late))) == essentials(late)
    command.run(*convert, "--selector=for=refused-late")
    assert_converted(api, late)
    assert_only_a_deleted_claim_loses_its_disk(api, driver, late)


def test_a_pod_that_comes_after_the_plan_is_noticed(api, command, convert, provision, proxy, workspace):
    pv = provision("data")["data"]
    command.go_through(proxy)
    hold = proxy.hold("list", "volumeattachments")
    running = command.child(workspace, *convert)
    hold.wait()
    api.create(objects.pod("late", ["data"], nodeName="b-1"))
    hold.release()
    assert (running.wait(), "1 in use" in running.log) == (0, True)
    assert_unchanged(api, pv)


def test_with_wait_a_rolling_restart_converts_a_stateful_set(api, command, convert, provision, scheduler, workspace):
    """The test plays the kubelet and the attach-detach controller."""
    volumes = provision("data-db-0", "data-db-1")
    api.create(objects.stateful_set("db", "fast", 2))
    assert [node_of(api, pod) for pod in ("db-0", "db-1")] == ["b-1", "b-1"]
    api.create_all(map(attachment, volumes.values()))
    provision("data-db-backup")
    running = command.child(workspace, *convert, "--wait", "-n", "apps", "sts/db")
    eventually(lambda: "Working on 2 PVs" in running.log)

    api.request("DELETE", api.path("Pod", "db-1"), {"gracePeriodSeconds": 30})
    eventually(lambda: f"converted {name_of(volumes['data-db-1'])}" in running.log)
    assert_converted(api, volumes["data-db-1"])
    api.delete("Pod", "db-1")
    assert node_of(api, "db-1") == "b-1"

    running.signal(signal.SIGTERM)
    assert (running.wait(), "1 converted, 1 postponed" in running.log) == (143, True)
    assert_unchanged(api, volumes["data-db-0"])


def leave_as_release_0_1_0_did(api, pv, stage, folder):
    """Its annotation, its label and its backup files, spelt out here because no code writes them any more."""
    name, old = name_of(pv), for_creation(pv)
    term = {"matchExpressions": [{"key": ZONE, "operator": "In", "values": ["b"]}]}
    change = {
        "nodeAffinity": {"required": {"nodeSelectorTerms": [term]}},
        "labels": {ZONE: "b"},
        "annotations": {"csi-provisioner/accessible-topology": f'[{{"{DRIVER_ZONE}":"b"}}]'},
    }
    metadata = {field: old["metadata"][field] | change[field] for field in ("labels", "annotations")}
    new = old | {"metadata": old["metadata"] | metadata, "spec": old["spec"] | {"nodeAffinity": change["nodeAffinity"]}}
    taken = {"reclaimPolicy": "Delete", "finalizers": old["metadata"]["finalizers"]}
    retain = {"persistentVolumeReclaimPolicy": "Retain"}

    def marked(**mark):
        return {"csi-provisioner/conversion": json.dumps(mark)}

    held = {"labels": {REGION: "csi-provisioner-converting"}, "annotations": marked(stage="Held")}
    api.patch(PV, name, {"metadata": held})
    if stage == "held":
        return
    mark = marked(stage="Retained", change=change, **taken)
    protected = {"finalizers": ["kubernetes.io/pv-protection"]}
    api.patch(PV, name, {"metadata": {"annotations": mark, **protected}, "spec": retain})
    saved = folder / f"{name}_{pv['metadata']['uid']}"
    saved.mkdir()
    (saved / "old.json").write_text(json.dumps(old))
    (saved / "new.json").write_text(json.dumps(new))
    (saved / "unfinished").write_text(api.get("Namespace", "kube-system")["metadata"]["uid"])
    if stage != "retained":
        api.delete(PV, name, force=stage != "terminating")
    if stage == "recreated":
        annotations = new["metadata"]["annotations"] | marked(stage="Recreated", **taken)
        metadata = new["metadata"] | {"annotations": annotations} | protected
        api.create(new | {"metadata": metadata, "spec": new["spec"] | retain})


def test_what_release_0_1_0_left_half_done_is_finished(api, command, convert, provision, driver, tmp_path):
    volumes = provision("held", "retained", "terminating", "missing", "recreated")
    for stage, pv in volumes.items():
        leave_as_release_0_1_0_did(api, pv, stage, tmp_path)
    folder = f"--backup-dir={tmp_path}"
    plan = groups_of(command.run("--vendor-keys", MAP_ZONE, folder, "-o", "json", status=1))
    assert sorted(plan["unfinished"]) == sorted(volumes)

    assert "2 converted, 3 resumed, 0 with nothing to do." in command.run(*convert, folder)
    for pv in volumes.values():
        assert_converted(api, pv)
    assert list(tmp_path.glob("*/unfinished")) == []
    assert_only_a_deleted_claim_loses_its_disk(api, driver, volumes["missing"])


def test_a_translated_volume_gets_the_guard_only_when_asked(api, command, controller_manager):
    gce, key = "pd.csi.storage.gke.io", "topology.gke.io/zone"
    api.create_all(objects.zonal_nodes(["a"], 1, key, gce))
    reported = {"csi-provisioner/accessible-topology": json.dumps([{key: "a"}])}
    api.create(volume("translated", driver=gce, terms=[{ZONE: ["a"]}], annotations=reported))
    api.create(volume("vendor", driver=gce, terms=[{key: ["a"]}]))
    assert groups_of(command.run("--vendor-keys", "-o", "json")) == {"to convert": ["vendor"]}
    assert groups_of(command.run("--guard", "--apply", "-o", "json")) == {"converted": ["translated"]}
    [term] = api.get(PV, "translated")["spec"]["nodeAffinity"]["required"]["nodeSelectorTerms"]
    assert term["matchExpressions"][1:] == [{"key": key, "operator": "Exists"}]
    assert groups_of(command.run("--guard", "-o", "json")) == {}


def test_affinity_is_changed_in_place_where_the_api_server_allows_it(api, command, convert):
    """Without the gate MutablePVNodeAffinity, it still lets a beta label be replaced by its successor."""
    beta, stable = "beta.kubernetes.io/instance-type", "node.kubernetes.io/instance-type"
    old = api.create(volume("pv", terms=[{beta: ["large"]}], labels={REGION: "r"}))
    assert "1 converted" in command.run(*convert, f"--topology-key-map={beta}={stable}")
    new = api.get(PV, "pv")
    assert (new["metadata"]["uid"], affinity(new)) == (old["metadata"]["uid"], [{stable: ["large"]}])
    assert (labels_of(new), state_of(api, old)) == ({REGION: "r"}, None)


async def test_without_a_pv_controller_the_run_stops_after_the_volumes_in_hand(api, command):
    for claim in api.create_all(objects.claim(f"data-{number}", "") for number in range(10)):
        reference = {field: claim["metadata"][field] for field in ("name", "namespace", "uid")}
        bind(api, claim, api.create(volume(name_of(claim), terms=[{DRIVER_ZONE: ["b"]}], claimRef=reference)))
    async with Client(config.for_command(str(command.kubeconfig)), fence=None) as client:
        policy = Policy(key_map={DRIVER_ZONE: ZONE})
        run = UpgradeVolumes(client, policy, Selection(), ProgressDisplay(every_volume=False))
        await run.convert(Replacer(client, Patience(binding=0.2)), None, wait=False)
    counts = run.report(Status.CONVERTED).counts
    assert (counts, len(api.list(PV))) == ({"converted": 0, "postponed": 2, "unfinished": 8}, 10)
