"""What the journal stores, what that costs, and how each kind of entry ends."""

import json
import signal

import msgspec
import pytest
from csi_provisioner_drivers.mock import Fault, Status
from grpc import StatusCode

from provisioner.csi import csi_pb2
from provisioner.devcluster import objects
from provisioner.devcluster.client import identity
from provisioner.devcluster.objects import CSI, DRIVER_ZONE, SELECTED_NODE
from provisioner.sidecar.claims.reclaim import EVENT_SECONDS
from provisioner.sidecar.journal.format import ENTRY, TABLE
from provisioner.sidecar.journal.options import Timing
from provisioner.volumes.pv import FINALIZER
from provisioner.volumes.volume_request import SecretRef
from tests.harness import eventually, handed_claim, journal, release, wait_for_event, wait_for_volume

MULTI_WRITER = csi_pb2.VolumeCapability.AccessMode.SINGLE_NODE_MULTI_WRITER
ENTRIES = "csi_provisioner_journal_entries"
DURABLE = "csi_provisioner_journal_durable"
RECOVERIES = "csi_provisioner_journal_recoveries_total"
ABANDONED = "csi_provisioner_journal_abandoned_total"
UNPROTECTED = "csi_provisioner_journal_unprotected_calls_total"


@pytest.fixture(autouse=True)
def _storage(api):
    api.create_all([*objects.zonal_nodes("ab"), objects.storage_class("fast")])


def submit(api, name, class_name="fast"):
    return api.create(handed_claim(name, class_name, node="a-1"))


def policy_of(api, request):
    return api.wait("PersistentVolume", request.name)["spec"]["persistentVolumeReclaimPolicy"]


def failing(code, when):
    def hook(method, request, proceed):
        if method == "CreateVolume" and when(request):
            raise Status(code, "Not now.")
        return proceed()

    return hook


def test_a_lone_claim_costs_one_write_before_its_call_and_a_burst_shares_its_writes(api, driver, proxy, start_sidecar):
    def writes():
        return len(proxy.seen("create update", "leases"))

    sidecar = start_sidecar(driver, "--kube-api-qps=-1", kubeconfig=proxy.kubeconfig)
    wait_for_volume(api, submit(api, "first"))
    eventually(lambda: journal.balanced(api, driver, 1))
    before, held = writes(), driver.hold("CreateVolume")
    lone = submit(api, "lone")
    held.wait()
    assert writes() == before + 1
    assert journal.entries(api, lone)
    held.release()
    eventually(lambda: journal.balanced(api, driver, 2))

    # The pause makes it a burst, however slowly this machine creates claims.
    before = writes()
    sidecar.signal(signal.SIGSTOP)
    api.create_all(handed_claim(f"burst-{number}", "fast", node="a-1") for number in range(100))
    sidecar.signal(signal.SIGCONT)
    eventually(lambda: journal.balanced(api, driver, 102), timeout=60)
    print(f"{writes() - before} journal writes for 100 claims")
    assert writes() - before <= 0.4 * 100
    assert sidecar.metric("csi_provisioner_journal_writes_total") == writes()


def test_a_request_is_recovered_whole_and_its_secret_by_reference(api, driver, proxy, start_sidecar):
    driver.config.secrets = {"password": "open sesame"}
    secret = {f"csi.storage.k8s.io/provisioner-secret-{part}": CSI for part in ("name", "namespace")}
    zones = [{DRIVER_ZONE: ["a", *(f"zone-{number}" for number in range(2000))]}]
    api.create(objects.named("Secret", CSI, CSI, stringData=driver.config.secrets))
    api.create(objects.storage_class("wide", allowed=zones, parameters=secret | {"note": 'ünï"\n'}))
    sidecar = start_sidecar(driver, "--timeout=1m", kubeconfig=proxy.kubeconfig)
    held = driver.hold("CreateVolume", after=True)
    claim = submit(api, "data", "wide")
    [first] = held.wait()
    assert len(first.accessibility_requirements.requisite) == 2001
    assert journal.annotations(api, TABLE)
    assert (sidecar.metric(ENTRIES, state="open"), sidecar.metric(DURABLE)) == (1, 1)
    assert sidecar.metric("csi_provisioner_journal_oldest_entry_age_seconds") > 0

    sidecar.kill()
    api.delete("Node", "a-1")
    held.release()
    sidecar.start()
    wait_for_event(api, claim, "VolumeRecovered", "has its PV now")
    assert driver.calls("CreateVolume") == [first, first]
    eventually(lambda: journal.balanced(api, driver, 1))
    assert (sidecar.metric(RECOVERIES, outcome="written"), sidecar.metric(ENTRIES)) == (1, 0)
    sent = "".join(call.body for call in proxy.calls) + sidecar.log
    assert "sesame" not in sent
    assert "b3BlbiBzZXNhbWU" not in sent


def test_each_kind_of_entry_that_a_run_can_inherit_meets_its_own_end(api, driver, start_sidecar):
    secret = {f"csi.storage.k8s.io/provisioner-secret-{part}": CSI for part in ("name", "namespace")}
    api.create(objects.storage_class("locked", parameters=secret))
    live = submit(api, "live")
    names = ("fresh", "marked", "served", "old", "written", "expired", "newer")
    fresh, marked, served, old, written, expired, newer = map(journal.volume_request, names)
    class_uid = api.get("StorageClass", "fast")["metadata"]["uid"]
    as_built = {"class_uid": class_uid, "topology": True, "csi_access_modes": (MULTI_WRITER,)}
    wanted = journal.volume_request("live", live["metadata"]["uid"], node="a-1", **as_built)
    locked = journal.volume_request("locked", class_name="locked", secrets={"provisioner": SecretRef(CSI, CSI)})
    forged = journal.volume_request("forged", reclaim_policy="Retain", secrets={"provisioner": SecretRef(CSI, "x")})
    [(newer_key, text)] = journal.entry(newer).items()
    unreadable = {newer_key: json.dumps(json.loads(text) | {"version": 2}), f"{ENTRY}cut": text[:40]}
    unreadable[f"{ENTRY}deep"] = '{"x":' + "[" * 50_000
    ages = [(each, 0) for each in (fresh, served, written, locked, forged)]
    ages += [(old, EVENT_SECONDS + 60), (wanted, EVENT_SECONDS + 60), (expired, Timing().lifetime + 60)]
    entries = {key: text for each, age in ages for key, text in journal.entry(each, age).items()}
    journal.store_page(api, entries | journal.entry(marked, marked=True))
    journal.store_page(api, unreadable | {"example.com/note": "theirs"}, number=3)
    about = msgspec.to_builtins(served.claim)
    api.create(objects.named("Event", "served", objects.APPS, involvedObject=about, reason="ProvisioningSucceeded"))
    source = {"driver": objects.DRIVER, "volumeHandle": driver.add_disk("vol-written", name=written.name).id}
    spec = {"csi": source, "accessModes": ["ReadWriteOnce"], "capacity": {"storage": "1Gi"}}
    api.create(objects.named("PersistentVolume", written.name, spec=spec))
    driver.hook = failing(StatusCode.INTERNAL, lambda request: request.name == expired.name)
    sidecar = start_sidecar(driver, "--retry-interval-max=500ms")

    assert [policy_of(api, each) for each in (marked, served, old, wanted)] == ["Retain", "Retain", "Retain", "Delete"]
    wait_for_event(api, api.get("PersistentVolume", old.name), "VolumeRetained", "another sidecar may have served")
    wait_for_event(api, journal.claim_of(written), "VolumeRecovered", "already has its PV")
    wait_for_event(api, journal.claim_of(fresh), "VolumeRecovered", "is deleted")
    for each in (expired, forged):
        wait_for_event(api, journal.claim_of(each), "VolumeAbandoned", each.name)
    wait_for_event(api, journal.claim_of(locked), "ProvisioningFailed", "stays in the journal")
    page = objects.named("Lease", journal.page({}, 3)["metadata"]["name"], CSI)
    for reason in ("format version 2", f"{ENTRY}cut", f"{ENTRY}deep"):
        wait_for_event(api, page, "JournalEntryUnreadable", reason)
    assert [sidecar.metric(ENTRIES, state=state) for state in ("open", "parked", "unreadable")] == [0, 1, 3]
    outcomes = {"written": 1, "retained": 3, "already_written": 1, "cleaned_up": 1}
    assert {outcome: sidecar.metric(RECOVERIES, outcome=outcome) for outcome in outcomes} == outcomes
    assert sidecar.metric(ABANDONED) == 2

    api.create(objects.named("Secret", CSI, CSI))
    wait_for_event(api, journal.claim_of(locked), "VolumeRecovered", "is deleted")
    eventually(lambda: journal.entries(api) == unreadable)
    assert journal.annotations(api)["example.com/note"] == "theirs"
    assert {disk.name for disk in driver.disks()} == {each.name for each in (marked, served, old, wanted, written)}
    assert not {written.name, newer.name, forged.name} & {request.name for request in driver.calls("CreateVolume")}


def test_a_refusal_ends_an_entry_only_if_no_unknown_outcome_came_before(api, driver, start_sidecar):
    sidecar = start_sidecar(driver, "--retry-interval-max=1s")
    driver.config.faults.append(Fault("CreateVolume", StatusCode.INVALID_ARGUMENT))
    refused = submit(api, "refused")
    wait_for_event(api, refused, "ProvisioningFailed", "INVALID_ARGUMENT")
    api.delete(*identity(refused))
    eventually(lambda: not journal.entries(api) and not sidecar.metric(ENTRIES))

    driver.config.faults[:] = [
        Fault("CreateVolume", StatusCode.DEADLINE_EXCEEDED, times=1, after=True),
        Fault("CreateVolume", StatusCode.INTERNAL),
    ]
    claim = submit(api, "doubted")
    wait_for_event(api, claim, "ProvisioningFailed", "INTERNAL")
    api.delete(*identity(claim))
    driver.wait_for("CreateVolume", len(driver.calls("CreateVolume")) + 2)
    assert len(journal.entries(api, claim)) == sidecar.metric(ENTRIES, state="parked") == 1

    driver.config.faults.clear()
    driver.wait_for("DeleteVolume")
    eventually(lambda: journal.balanced(api, driver, 0))


def test_a_claim_with_a_parked_entry_can_be_rescheduled(api, driver, start_sidecar):
    codes = [StatusCode.UNAVAILABLE]

    def hook(method, request, proceed):
        if method == "CreateVolume" and request.accessibility_requirements.preferred[0].segments[DRIVER_ZONE] == "a":
            raise Status(codes.pop() if codes else StatusCode.RESOURCE_EXHAUSTED, "Zone a is full.")
        return proceed()

    driver.hook = hook
    start_sidecar(driver)
    claim = submit(api, "data")
    api.wait("PersistentVolumeClaim", "data", lambda now: SELECTED_NODE not in now["metadata"]["annotations"])
    assert journal.entries(api, claim)

    api.patch("PersistentVolumeClaim", "data", {"metadata": {"annotations": {SELECTED_NODE: "b-1"}}})
    assert objects.affinity(wait_for_volume(api, claim)) == [{DRIVER_ZONE: ["b"]}]
    eventually(lambda: journal.balanced(api, driver, 1))


def test_an_entry_that_is_removed_by_hand_ends_with_a_warning(api, driver, start_sidecar):
    stuck = journal.volume_request()
    page = journal.store_page(api, journal.entry(stuck))
    driver.hook = failing(StatusCode.INTERNAL, lambda request: request.name == stuck.name)
    sidecar = start_sidecar(driver)
    eventually(lambda: sidecar.metric(ENTRIES, state="parked") == 1)

    removal = {"metadata": {"annotations": dict.fromkeys(journal.entries(api))}}
    api.patch("Lease", page["metadata"]["name"], removal, CSI)
    wait_for_volume(api, submit(api, "next"))
    assert stuck.name in wait_for_event(api, journal.claim_of(stuck), "VolumeAbandoned", "by hand")["message"]
    eventually(lambda: journal.balanced(api, driver, 1))
    assert (sidecar.metric(ENTRIES), sidecar.metric(ABANDONED)) == (0, 1)


def test_pages_carry_the_election_labels_and_a_refused_journal_stops_claims_only_if_it_is_required(
    api, driver, proxy, start_sidecar
):
    refusal = proxy.refuse("create update", "leases", 422)
    strict = start_sidecar(driver, "--journal=required", kubeconfig=proxy.kubeconfig)
    claim = submit(api, "first")
    wait_for_event(api, claim, "ProvisioningFailed", "--journal=required")
    assert not driver.calls("CreateVolume")
    assert strict.metric("csi_provisioner_claims_waiting", reason="journal") == 1
    strict.kill()

    sidecar = start_sidecar(driver, "--leader-election-labels=team:storage", kubeconfig=proxy.kubeconfig)
    wait_for_volume(api, claim)
    wait_for_volume(api, submit(api, "second"))
    warning = wait_for_event(api, journal.page({}), "JournalUnavailable", "can leak a disk")
    assert (warning["count"], sidecar.metric(UNPROTECTED), sidecar.metric(DURABLE)) == (1, 2, 0)

    refusal.lift()
    eventually(lambda: sidecar.metric(DURABLE) == 1)
    assert [page["metadata"]["labels"]["team"] for page in journal.pages(api)] == ["storage"]
    assert sidecar.metric("csi_provisioner_claims_waiting") == 0


def test_without_permission_it_works_from_memory_until_the_permission_comes(api, driver, permissions, start_sidecar):
    claim = submit(api, "kept")
    api.create(journal.page(journal.entry(journal.volume_request("kept", claim["metadata"]["uid"]))))
    permissions.withhold("leases")
    sidecar = start_sidecar(driver)
    pv = wait_for_volume(api, claim)
    assert sidecar.metric(DURABLE) == 0

    # Its owner keeps the disk by hand, while the entry of an earlier run is out of the sidecar's sight.
    api.patch("PersistentVolume", pv["metadata"]["name"], {"spec": {"persistentVolumeReclaimPolicy": "Retain"}})
    api.delete(*identity(claim))
    api.delete(*identity(pv))
    api.wait_gone(*identity(pv))
    permissions.restore()
    eventually(lambda: sidecar.metric(DURABLE) == 1)
    assert wait_for_volume(api, claim)["spec"]["persistentVolumeReclaimPolicy"] == "Retain"
    assert sidecar.log.count("a restart during CreateVolume can leak a disk") == 1

    held = driver.hold("CreateVolume")
    stored = submit(api, "stored")
    held.wait()
    assert journal.entries(api, stored)


@pytest.mark.parametrize("verb", ["list", "create"])
def test_a_journal_that_lacks_one_verb_is_not_called_durable(api, driver, permissions, start_sidecar, verb):
    permissions.withhold("leases", verb)
    sidecar = start_sidecar(driver)
    wait_for_volume(api, submit(api, "data"))
    assert sidecar.metric(DURABLE) == 0
    assert f"No permission to {verb} leases" in sidecar.log


def test_no_call_is_made_while_the_journal_cannot_be_written(api, driver, proxy, start_sidecar):
    sidecar = start_sidecar(driver, kubeconfig=proxy.kubeconfig)
    wait_for_volume(api, submit(api, "first"))
    eventually(lambda: journal.balanced(api, driver, 1))

    # An API server that is starting answers 403 for a moment.
    proxy.refuse("update", "leases", 403, times=2)
    outage = proxy.refuse("update", "leases", 500)
    claim = submit(api, "second")
    wait_for_event(api, claim, "ProvisioningFailed", "until the journal can be written")
    assert len(driver.calls("CreateVolume")) == sidecar.metric(DURABLE) == 1

    outage.lift()
    eventually(lambda: journal.balanced(api, driver, 2))


def test_neither_disk_nor_finalizer_goes_before_the_entrys_removal_is_stored(api, driver, proxy, start_sidecar):
    api.create(objects.storage_class("kept", reclaimPolicy="Retain"))
    sidecar = start_sidecar(driver, kubeconfig=proxy.kubeconfig)
    held = driver.hold("CreateVolume")
    doomed, kept = submit(api, "doomed"), submit(api, "kept", "kept")
    held.wait(2)
    volumes = proxy.hold("create", "persistentvolumes")
    held.release()
    eventually(lambda: sum('"marked"' in text for text in journal.entries(api).values()) == 2)
    removals = proxy.hold("update", "leases")
    volumes.release()
    release(api, doomed, wait_for_volume(api, doomed))
    pv = wait_for_volume(api, kept)
    api.delete(*identity(kept))
    api.delete(*identity(pv))
    removals.wait()

    eventually(lambda: sidecar.metric("workqueue_unfinished_work_seconds", name="volumes") > 1)
    assert not driver.calls("DeleteVolume")
    assert api.get(*identity(pv))["metadata"]["finalizers"] == [FINALIZER]
    removals.release()
    eventually(lambda: not api.list("PersistentVolume"))
    assert [disk.name for disk in driver.disks()] == [pv["metadata"]["name"]]
