"""One replica works at a time, whatever becomes of the others."""

import signal
import time

import pytest

from provisioner.devcluster import objects
from provisioner.devcluster.client import identity
from provisioner.devcluster.objects import CSI
from provisioner.kube.election import TERMS, micro_time
from tests.harness import eventually, handed_claim, journal, wait_for_event, wait_for_volume

LEASE = "mock-csi-example-com"


def election(duration=4, deadline=3):
    return (
        "--leader-election",
        f"--leader-election-lease-duration={duration}s",
        f"--leader-election-renew-deadline={deadline}s",
        "--leader-election-retry-period=250ms",
    )


def leader_lease(holder, term, notes=None):
    now = micro_time(time.time())
    spec = {"holderIdentity": holder, "leaseDurationSeconds": 1, "leaseTransitions": term, "renewTime": now}
    return objects.named("Lease", LEASE, CSI, metadata={"annotations": notes or {}}, spec=spec)


def leading(sidecar):
    sidecar.wait_for_log("Became the leader")
    return sidecar


def waiting(sidecar):
    sidecar.wait_for_log("Waiting to lead")
    return sidecar


@pytest.fixture(autouse=True)
def _storage(api):
    api.create_all([*objects.zonal_nodes("a"), objects.storage_class("fast", immediate=True)])


def test_a_successor_finishes_the_call_of_a_leader_that_died(api, driver, start_sidecar):
    first = leading(start_sidecar(driver, *election(), "--leader-election-labels=team:storage", "--timeout=1m"))
    second = waiting(start_sidecar(driver, *election()))
    held = driver.hold("CreateVolume", after=True)
    claim = api.create(handed_claim("data", "fast"))
    held.wait()
    lease = api.get("Lease", LEASE, CSI)
    assert lease["metadata"]["labels"] == {"team": "storage"}
    assert [each.http("/healthz/leader-election") for each in (first, second)] == [(200, "ok")] * 2
    eventually(lambda: [each.http("/readyz") for each in (first, second)] == [(200, "ok")] * 2)
    assert [each.metric("leader_election_master_status", name=LEASE) for each in (first, second)] == [1, 0]
    assert len(driver.calls("CreateVolume")) == 1

    first.kill()
    api.delete(*identity(claim))
    held.release()
    wait_for_event(api, claim, "VolumeRecovered", "is deleted")
    assert api.get("Lease", LEASE, CSI)["spec"]["leaseTransitions"] == lease["spec"]["leaseTransitions"] + 1
    eventually(lambda: journal.balanced(api, driver, 0))


def test_the_lease_is_renewed_while_a_backlog_uses_up_the_budget_for_requests(api, driver, start_sidecar):
    api.create_all(handed_claim(f"waiting-{number}", "fast") for number in range(300))
    sidecar = leading(start_sidecar(driver, *election(), "--kube-api-qps=1", "--kube-api-burst=1"))
    renewals = set()
    eventually(lambda: renewals.add(api.get("Lease", LEASE, CSI)["spec"]["renewTime"]) or len(driver.disks()) > 100)
    assert sidecar.running
    assert len(renewals) > len(api.list("PersistentVolume"))
    assert api.get("Lease", LEASE, CSI)["spec"]["leaseTransitions"] == 0


def test_a_former_leader_that_wakes_cannot_overwrite_the_journal(api, driver, proxy, start_sidecar):
    # As after a pause that stopped its clock too, it believes that it has an hour left.
    former = leading(start_sidecar(driver, *election(7200, 3600), kubeconfig=proxy.kubeconfig))
    eventually(lambda: journal.pages(api))
    proxy.hold("update", "leases", when=lambda call: call.name == LEASE).wait()
    late_write = proxy.hold("update", "leases")
    old = api.create(handed_claim("old", "fast"))
    late_write.wait()
    former.signal(signal.SIGSTOP)
    api.delete(*identity(old))
    api.patch("Lease", LEASE, {"spec": {"leaseDurationSeconds": 1}}, CSI)

    held = driver.hold("CreateVolume")
    leading(start_sidecar(driver, *election(60, 50), "--timeout=1m"))
    new = api.create(handed_claim("new", "fast"))
    [request] = held.wait()
    pages = journal.pages(api)
    late_write.release()
    former.signal(signal.SIGCONT)

    assert former.wait() == 1
    assert late_write.reached[0].status == 409
    assert journal.pages(api) == pages
    assert journal.entries(api).keys() == journal.entries(api, new).keys()
    assert driver.calls("CreateVolume") == [request]


def test_a_leader_that_cannot_renew_stops_before_its_successor_starts(api, driver, proxy, start_driver, start_sidecar):
    first = leading(start_sidecar(driver, *election(5, 2), "--timeout=1m", kubeconfig=proxy.kubeconfig))
    others = start_driver()
    second = waiting(start_sidecar(others, *election(60, 50)))
    held = driver.hold("CreateVolume")
    claim = api.create(handed_claim("data", "fast"))
    held.wait()

    proxy.hold("get update", "leases", when=lambda call: call.name == LEASE)
    assert first.wait() == 1
    assert "Became the leader" not in second.log
    assert "Lost the Lease" in first.log
    pv = wait_for_volume(api, claim)
    assert [disk.id for disk in others.disks()] == [pv["spec"]["csi"]["volumeHandle"]]
    assert not proxy.seen("create", "persistentvolumes")


def test_a_leader_outlasts_failed_renewals_and_yields_to_a_new_holder(api, driver, proxy, start_sidecar):
    sidecar = leading(start_sidecar(driver, *election(7200, 3600), kubeconfig=proxy.kubeconfig))
    proxy.refuse("update", "leases", 500, when=lambda call: call.name == LEASE, times=1)
    proxy.drop("update", "leases", when=lambda call: call.name == LEASE, times=2, after=True).wait(2)
    wait_for_volume(api, api.create(handed_claim("data", "fast")))
    assert api.get("Lease", LEASE, CSI)["spec"]["leaseTransitions"] == 0

    api.patch("Lease", LEASE, {"spec": {"holderIdentity": "another"}}, CSI)
    assert sidecar.wait() == 1
    assert api.get("Lease", LEASE, CSI)["spec"]["holderIdentity"] == "another"


@pytest.mark.parametrize("release", [True, False])
def test_the_lease_is_released_on_exit_only_with_the_feature_gate(api, driver, start_sidecar, release):
    gate = f"--feature-gates=ReleaseLeaderElectionOnExit={str(release).lower()}"
    assert leading(start_sidecar(driver, *election(60, 50), gate)).stop() == 0
    assert bool(api.get("Lease", LEASE, CSI)["spec"].get("holderIdentity")) != release


def test_an_orphan_is_retained_if_a_leader_without_a_journal_came_after_its_entry(api, driver, start_sidecar):
    before, after = journal.volume_request("before"), journal.volume_request("after")
    # Term 1 was another program's, so the run of terms in the annotation begins at 2.
    api.create(leader_lease("dead", 2, {TERMS: "2-2"}))
    journal.store_page(api, journal.entry(before, term=0) | journal.entry(after, term=2))
    start_sidecar(driver, *election(60, 50))

    assert api.wait("PersistentVolume", before.name)["spec"]["persistentVolumeReclaimPolicy"] == "Retain"
    wait_for_event(api, journal.claim_of(after), "VolumeRecovered", "is deleted")
    assert [disk.name for disk in driver.disks()] == [before.name]
    wait_for_event(api, journal.claim_of(before), "VolumeRetained", before.name)
    assert api.get("Lease", LEASE, CSI)["metadata"]["annotations"][TERMS] == "2-3"


def test_another_programs_term_ends_the_run_of_journaled_terms(api, driver, start_sidecar):
    request = journal.volume_request()
    api.create(leader_lease("go-sidecar", 4, {TERMS: "0-3"}))
    api.create(journal.page(journal.entry(request, term=3)))
    start_sidecar(driver, *election(60, 50))

    assert api.wait("PersistentVolume", request.name)["spec"]["persistentVolumeReclaimPolicy"] == "Retain"
    assert api.get("Lease", LEASE, CSI)["metadata"]["annotations"][TERMS] == "5-5"


# Without POD_NAMESPACE or a service account, the Go sidecar looks in `default`, and our journal follows NAMESPACE.
TWO_NAMESPACES = {"POD_NAMESPACE": None, "NAMESPACE": CSI}


def test_the_lease_is_the_go_sidecars_also_where_the_journal_is_elsewhere(api, cluster, driver, start_sidecar):
    sidecar = start_sidecar(driver, *election(60, 50), env=TWO_NAMESPACES, kubeconfig=cluster.kubeconfig("admin"))
    try:
        wait_for_volume(api, api.create(handed_claim("data", "fast")))
        assert journal.pages(api)
        leaders = [lease["metadata"] for lease in api.list("Lease") if lease["metadata"]["name"] == LEASE]
        assert [lease["namespace"] for lease in leaders] == ["default"]
    finally:
        sidecar.kill()
        api.delete("Lease", LEASE, "default")


def test_a_sidecar_that_may_not_have_the_lease_is_not_ready_and_names_the_way_out(driver, start_sidecar):
    sidecar = start_sidecar(driver, *election(60, 50), env=TWO_NAMESPACES)
    sidecar.wait_for_log(f"--leader-election-namespace={CSI}")
    assert sidecar.http("/readyz")[0] == 503
