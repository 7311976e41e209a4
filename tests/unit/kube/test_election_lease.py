"""What the election reads from the Lease and writes to it, with the real client and the API server in memory."""

import asyncio

import pytest
from msgspec.structs import replace

from provisioner.kube.clock import Clock
from provisioner.kube.election import TERMS, Election, ElectionConfig, LeadershipLost
from provisioner.kube.errors import ApiError
from provisioner.kube.transport import Reply
from tests.simulation.rest import StoreTransport, client_of
from tests.simulation.store import Refused, Store
from tests.unit.kube.virtual_time import now, on_virtual_time

CONFIG = ElectionConfig("csi", "driver", "pod-0", instance="first")
HANG = "hang"


class Server(StoreTransport):
    """Each write meets the next of `failures`, if there is one: a status, or HANG."""

    def __init__(self):
        super().__init__(Store(lambda: "1970-01-01T00:01:00Z"))
        self.methods = []
        self.failures = []

    async def exchange(self, request, authorization):
        self.methods.append(request.method)
        if request.method != "GET" and self.failures:
            failure = self.failures.pop(0)
            return await asyncio.Future() if failure == HANG else Reply(failure, b"{}")
        return await super().exchange(request, authorization)

    @property
    def lease(self):
        return self.store.get("leases", "driver", "csi")

    def create(self, metadata=None, **fields):
        self.store.create("leases", {"metadata": {"name": "driver", **(metadata or {})}, **fields}, "csi")

    def change(self, **patch):
        self.store.patch("leases", "driver", patch, "csi")

    def candidate(self, **changes):
        return Election(client_of(self), replace(CONFIG, **changes), Clock(now, now))

    async def elected(self, **changes):
        election = self.candidate(**changes)
        await election.acquire()
        return election


async def holds_for(election, seconds):
    try:
        await asyncio.wait_for(election.hold(), seconds)
    except TimeoutError:
        return election.leading
    return False


@on_virtual_time
async def test_a_lease_is_taken_only_after_it_has_stood_still_for_its_holders_duration():
    server = Server()
    server.create(spec={"holderIdentity": "go", "leaseDurationSeconds": 40, "leaseTransitions": 3})
    candidate = server.candidate()
    acquiring = asyncio.create_task(candidate.acquire())
    for renewal in range(5):
        await asyncio.sleep(30)
        assert not candidate.leading and candidate.healthy
        server.change(spec={"renewTime": str(renewal)})
    await acquiring
    assert 190 <= now() <= 200 and len(server.methods) < 100
    assert (candidate.term, candidate.unbroken_since, server.lease["spec"]["holderIdentity"]) == (4, 4, "pod-0")


@on_virtual_time
async def test_a_lease_without_a_holder_is_taken_at_once_and_keeps_what_others_put_on_it():
    for fields in ({}, {"spec": {"leaseDurationSeconds": 40}}):
        server = Server()
        server.create({"labels": {"theirs": "1"}, "annotations": {"note": "2"}}, **fields)
        election = await server.elected(labels={"ours": "3"})
        meta = server.lease["metadata"]
        assert meta["labels"] == {"theirs": "1", "ours": "3"} and meta["annotations"]["note"] == "2"
        assert (now(), election.lease_uid, election.lease_created) == (0, meta["uid"], 60)


@on_virtual_time
async def test_a_renewal_is_one_write_in_the_same_term_and_outlasts_failures_and_a_new_label():
    server = Server()
    election = await server.elected()
    acquired = server.lease["spec"]
    server.methods.clear()
    assert await holds_for(election, CONFIG.renew_period + 1) and server.methods == ["PUT"]
    server.failures = [503] * 20
    server.change(metadata={"labels": {"new": "1"}})
    assert await holds_for(election, 60) and not server.failures
    assert {key for key, value in server.lease["spec"].items() if value != acquired[key]} == {"renewTime"}


@on_virtual_time
async def test_a_short_retry_period_is_kept_and_the_lead_ends_with_the_renew_deadline():
    server = Server()
    election = await server.elected(retry_period=1)
    server.failures = [HANG] * 2
    await election.hold()
    assert now() == 1 + CONFIG.renew_deadline and not election.leading


@on_virtual_time
async def test_a_leader_makes_a_deleted_lease_again():
    server = Server()
    await server.elected()
    election = await server.elected()
    server.store.delete("leases", "driver", "csi")
    await election.confirm()
    assert await holds_for(election, 30)
    assert (server.lease["spec"]["holderIdentity"], election.term) == ("pod-0", 0)
    assert election.lease_uid == server.lease["metadata"]["uid"]


@on_virtual_time
async def test_a_leader_that_finds_the_lease_free_has_lost_it_and_does_not_take_it_again():
    server = Server()
    election = await server.elected()
    server.change(spec={"holderIdentity": ""})
    await election.hold()
    assert now() == CONFIG.renew_period and not election.leading and not server.lease["spec"]["holderIdentity"]


@on_virtual_time
async def test_a_leader_that_wakes_after_its_deadline_writes_nothing():
    server = Server()
    election = await server.elected()
    asyncio.get_running_loop().skip(CONFIG.validity)
    server.methods.clear()
    await election.hold()
    assert not server.methods


@on_virtual_time
async def test_the_loss_is_final_once_a_task_has_been_stopped_for_it():
    server = Server()
    time = [0]
    election = Election(client_of(server), CONFIG, Clock(lambda: time[0], now))
    await election.acquire()
    time[0] = CONFIG.duration
    assert not election.healthy
    with pytest.raises(LeadershipLost):
        election.guard()
    time[0] = 0  # As when a late answer moves the deadline.
    assert not election.leading


@on_virtual_time
async def test_a_bid_that_gets_no_answer_is_made_again():
    server = Server()
    server.failures = [HANG]
    election = await server.elected()
    assert election.leading and CONFIG.renew_deadline < now() <= CONFIG.renew_deadline + CONFIG.retry_period


@on_virtual_time
async def test_a_release_ends_the_lead_and_lets_a_successor_go_on_with_the_run_of_terms_at_once():
    server = Server()
    election = await server.elected()
    await asyncio.sleep(1)
    await election.release()
    assert not election.leading
    successor = await server.elected(identity="pod-1")
    assert (now(), successor.term, successor.unbroken_since) == (1, 1, 0)
    await asyncio.sleep(100)
    assert election.healthy

    await election.release()
    assert server.lease["spec"]["holderIdentity"] == "pod-1"


@pytest.mark.parametrize("change", [{"spec": {"leaseTransitions": 1}}, {"metadata": {"annotations": {TERMS: "x-0"}}}])
@on_virtual_time
async def test_another_programs_term_or_a_spoilt_record_breaks_the_run_of_terms(change):
    server = Server()
    await server.elected()
    server.change(**change)
    successor = await server.elected(identity="pod-1")
    assert successor.unbroken_since == successor.term > 0


@on_virtual_time
async def test_where_our_annotations_are_refused_a_leader_knows_its_lease_by_the_time_it_took_it():
    def admit(_plural, _old, new):
        if TERMS in new["metadata"].get("annotations", {}):
            raise Refused(422, "unknown annotation")

    server = Server()
    server.create({"annotations": {"note": "1"}})
    server.store.admission.append(admit)
    election = await server.elected()
    assert await holds_for(election, 30) and server.lease["metadata"]["annotations"] == {"note": "1"}
    await election.release()
    assert not server.lease["spec"]["holderIdentity"]

    await server.elected()
    await server.elected(instance="namesake")
    assert now() >= 30 + CONFIG.duration


@pytest.mark.parametrize("status", [404, 503])
@on_virtual_time
async def test_a_failure_that_is_no_verdict_on_our_annotations_does_not_drop_them(status):
    server = Server()
    server.failures = [status]
    await server.elected()
    assert TERMS in server.lease["metadata"]["annotations"]


@pytest.mark.parametrize("exists", [True, False])
@on_virtual_time
async def test_a_dry_run_stores_nothing_and_fails_on_anything_but_a_conflict(exists):
    server = Server()
    if exists:
        server.create(spec={"holderIdentity": "go"})
    version = server.store.version
    await server.candidate().try_as_dry_run()
    assert server.store.version == version and server.methods == ["GET", "PUT" if exists else "POST"]
    server.failures = [409, 403, 403]
    await server.candidate().try_as_dry_run()
    with pytest.raises(ApiError, match="403"):
        await server.candidate().try_as_dry_run()


@on_virtual_time
async def test_a_failing_renewal_is_repeated_after_a_pause():
    server = Server()
    election = await server.elected()
    server.failures = [503] * 100
    await election.hold()
    assert 20 < 100 - len(server.failures) < 80 and now() == CONFIG.validity


@on_virtual_time
async def test_the_renew_deadline_counts_from_a_late_answer():
    async def answer_late(request, authorization):
        await asyncio.sleep(2 if request.method == "POST" else 0)
        return await exchange(request, authorization)

    server = Server()
    exchange, server.exchange = server.exchange, answer_late
    election = await server.elected(retry_period=1)
    server.failures = [HANG] * 2
    await election.hold()
    assert now() == 2 + CONFIG.renew_deadline
