"""What an entry knows of its disk and its claim, and how that outlasts a merge, a copy and a restart."""

import asyncio
import json
import time

import pytest
from msgspec.structs import replace

from provisioner.kube.api.resources import VOLUMES
from provisioner.kube.errors import ApiError, api_error
from provisioner.sidecar.journal.batching import Arrival
from provisioner.sidecar.journal.entry import Outcome, State
from provisioner.sidecar.journal.format import ENTRY, PAGE_UID
from provisioner.sidecar.journal.options import Limits, Timing
from provisioner.topology.requirement import Requirement
from provisioner.volumes.volume_request import SNAPSHOT, Source
from tests.harness.journal import volume_request
from tests.simulation.scenarios import metric
from tests.unit.kube.virtual_time import now, on_virtual_time
from tests.unit.sidecar.journal.cluster import Cluster, add, add_many, wide


def zones(letters, start=0):
    return Requirement(tuple((("zone", letter),) for letter in letters), start)


async def three_tries(journal):
    """The entries of one request. A fourth makes the journal merge the first two."""
    return [await add(journal, uid="1", requirement=each) for each in (zones("bc", 1), zones("a"), zones("d"))]


async def merged_entry(journal):
    await add(journal, uid="1", requirement=zones("e"))
    [merged] = [entry for entry in journal.entries if len(entry.requirement.requisite) == 3]
    return merged


def write_volume(journal, entry, status):
    with pytest.raises(ApiError), journal.writing_volume(entry):
        raise api_error("create", VOLUMES, status, "scripted")


@on_virtual_time
async def test_a_merged_entry_names_the_places_of_both_and_is_stored_before_they_go():
    cluster, stored = Cluster(), []
    async with cluster.journal() as journal:
        older, newer, _ = await three_tries(journal)
        journal.note_claim_unbound("1", "7")
        cluster.store.watchers["leases"].append(lambda _: stored.append(len(cluster.records())))
        merged = await merged_entry(journal)
        await journal.flush()
    assert (merged.requirement, merged.volumes_version) == (zones("abc", 2), "7")
    assert (older.state, newer.state, merged.state) == (State.ENDED, State.ENDED, State.PARKED)
    assert not (merged.may_have_had_volume or merged.record.marked or merged.record.keep or cluster.warnings)
    assert (stored[0], stored[-1]) == (4, 3)


@pytest.mark.parametrize("which", [0, 1])
@on_virtual_time
async def test_a_merged_entry_may_have_had_a_volume_if_either_may(which):
    async with Cluster().journal() as journal:
        write_volume(journal, (await three_tries(journal))[which], 500)
        assert (await merged_entry(journal)).may_have_had_volume


@pytest.mark.parametrize("warning", ["marked", "keep"])
@pytest.mark.parametrize("which", [0, 1])
@on_virtual_time
async def test_a_merged_entry_is_stored_with_the_warnings_of_either(which, warning):
    async with Cluster().journal() as journal:
        stored = (await three_tries(journal))[which].stored
        stored.record = replace(stored.record, **{warning: True})
        assert getattr((await merged_entry(journal)).record, warning)


@pytest.mark.parametrize("first_two", [(None, zones("a")), (zones("a"), None)])
@on_virtual_time
async def test_an_entry_without_places_is_not_merged(first_two):
    async with Cluster().journal() as journal:
        for requirement in (*first_two, zones("b"), zones("c")):
            await add(journal, uid="1", requirement=requirement)
        assert len(journal.entries) == 4


@on_virtual_time
async def test_only_the_very_same_call_shares_an_entry_and_none_shares_one_on_a_leases_word():
    cluster = Cluster()
    async with cluster.journal() as journal:
        first = await add(journal, uid="1")
        assert await add(journal, uid="1") is first
        assert await add(journal, uid="1", size=1) is not first
    async with cluster.journal() as journal:
        assert not (await add(journal, uid="1")).recovered


@on_virtual_time
async def test_a_confirmed_entry_has_its_mount_options_again_and_does_not_store_them():
    cluster = Cluster()
    async with cluster.journal() as journal:
        await add(journal, uid="1", mount_options=("password=sesame",))
    async with cluster.journal() as journal:
        [entry] = journal.entries
        journal.confirm(entry, replace(entry.request, mount_options=("password=sesame",)))
        assert await add(journal, uid="1", mount_options=("password=sesame",)) is entry
        await journal.flush()
    assert "sesame" not in str(cluster.pages())


@pytest.mark.parametrize(
    ("statuses", "may_exist"), [([422], False), ([500], True), ([0], True), ([500, 422], True), ([422, 500], True)]
)
@on_virtual_time
async def test_a_mark_outlasts_a_failed_call_unless_each_write_of_the_volume_was_rejected(statuses, may_exist):
    async with Cluster().journal() as journal:
        entry, sibling = [await add(journal, uid="1", requirement=zones(letter)) for letter in "ab"]
        await journal.mark(entry)
        for status in statuses:
            write_volume(journal, entry, status)
        for each in (entry, sibling):
            journal.call_failed(each, Outcome.UNKNOWN)
        assert entry.may_have_had_volume == entry.record.marked == sibling.record.marked == may_exist


@on_virtual_time
async def test_a_mark_takes_back_that_the_disk_is_unused_and_stores_when_the_claim_last_waited():
    cluster = Cluster()
    async with cluster.journal() as journal:
        entry = await add(journal, uid="1")
        journal.note_claim_unbound("1", "7")
        journal.note_disk_unused(entry)
        await journal.mark(entry)
        [record] = cluster.records()
    assert (record.marked, record.claim_gone, record.volumes_version) == (True, False, "7")


@on_virtual_time
async def test_a_neighbours_mark_does_not_undo_that_a_disk_is_unused():
    async with Cluster().journal() as journal:
        served, unused, other, *_ = await add_many(journal, 12, padding=3000)
        await asyncio.sleep(60)
        journal.note_disk_unused(unused)
        await journal.mark(served)
        assert other.record.marked
        assert unused.record.claim_gone and not unused.record.marked


@pytest.mark.parametrize(("count", "padding", "seconds"), [(3, 20_000, 60), (12, 3000, 0)])
@on_virtual_time
async def test_neither_a_few_large_entries_nor_those_of_the_first_page_share_a_mark(count, padding, seconds):
    cluster = Cluster()
    async with cluster.journal() as journal:
        served, *_ = await add_many(journal, count, padding=padding)
        await asyncio.sleep(seconds)
        await journal.mark(served)
        assert [entry for entry in journal.entries if entry.record.marked] == [served]


@on_virtual_time
async def test_a_disk_that_is_found_unused_loses_its_mark():
    cluster = Cluster()
    async with cluster.journal() as journal:
        entry = await add(journal)
        await journal.mark(entry)
        write_volume(journal, entry, 500)
        journal.note_disk_unused(entry)
        await asyncio.sleep(2)
    [record] = cluster.records()
    assert record.claim_gone and not record.marked and not entry.may_have_had_volume


@on_virtual_time
async def test_news_of_a_disk_reaches_each_of_its_entries_and_not_the_claims_volume_of_another_name():
    async with Cluster().journal() as journal:
        entries = [await add(journal, uid="1", requirement=zones(letter)) for letter in "ab"]
        renamed = await journal.store_call(replace(entries[0].request, name="other"), None, "1", Arrival.RETRY)
        journal.note_disk_kept(entries[0])
        assert [entry.record.keep for entry in (*entries, renamed)] == [True, True, False]
        journal.report_to_siblings(entries[0], Outcome.PV_EXISTS)
        assert journal.entries == journal.of_claim("1") == [renamed]
        assert not journal.of_volume("pvc-1")


@on_virtual_time
async def test_a_claim_that_waits_again_undoes_the_verdicts_and_restarts_the_entrys_time():
    async with Cluster().journal(timing=Timing(lifetime=100)) as journal:
        entry = await add(journal, uid="1")
        journal.note_disk_unused(entry)
        journal.note_disk_kept(entry)
        entry.unbound_at = 0
        await asyncio.sleep(90)
        journal.note_claim_unbound("1", "7")
        assert not entry.is_judged and entry.unbound_at == pytest.approx(time.time(), abs=60)
        for state in (State.OPEN, State.ENDED):
            await asyncio.sleep(90)
            journal.expire_if_due(entry)
            assert entry.state is state


@pytest.mark.parametrize(
    ("claim_gone", "outcome", "released"),
    [(True, Outcome.REFUSED, True), (False, Outcome.REFUSED, False), (True, Outcome.STALLED, False)],
)
@on_virtual_time
async def test_a_source_is_let_go_early_only_after_final_errors_without_a_claim(claim_gone, outcome, released):
    source, sources = Source(SNAPSHOT, "apps", "nightly"), []
    async with Cluster().journal(limits=Limits(tries_before_dormant=2)) as journal:
        journal.source_listeners.append(sources.append)
        entry = await add(journal, source=source)
        journal.report(entry, outcome)
        if claim_gone:
            journal.note_disk_unused(entry)
        journal.expire_if_due(entry)
        assert not sources
        journal.expire_if_due(entry)
        assert sources == [source] * released


@on_virtual_time
async def test_only_calls_that_were_sent_stall_an_entry_and_the_claims_next_entry_inherits_them():
    async with Cluster().journal(limits=Limits(calls_before_stalling=2)) as journal:
        entry = await add(journal, uid="1")
        journal.call_failed(entry, Outcome.NOT_SENT)
        assert entry.state is State.OPEN
        journal.call_failed(entry, Outcome.UNKNOWN)
        assert entry.state is State.STALLED
        assert (await add(journal, uid="1", requirement=None)).state is State.STALLED


@on_virtual_time
async def test_a_recovered_entry_is_as_old_as_its_record_and_the_oldest_comes_first():
    cluster = Cluster()
    async with cluster.journal() as journal:
        for letter in "ab":
            await add(journal, uid="1", requirement=zones(letter))
    key, text = list(cluster.annotations(ENTRY).items())[-1]
    created = time.time() - 1000
    cluster.annotate({key: json.dumps(json.loads(text) | {"created": created})})
    async with cluster.journal() as journal:
        oldest, _ = journal.of_claim("1")
        assert (oldest.unbound_at, oldest.volumes_version, oldest.appeared_late) == (created, "1", False)
        assert now() - oldest.wanted_at == pytest.approx(1000, abs=60)


@on_virtual_time
async def test_an_entry_that_turns_up_later_is_known_as_such_and_gets_its_claim_looked_at():
    earlier, cluster, reconciled = Cluster(), Cluster(), []
    async with earlier.journal() as journal:
        await add(journal, uid="1")
    async with cluster.journal() as journal:
        journal.claim_listeners.append(reconciled.append)
        cluster.annotate(earlier.annotations(ENTRY))
        await asyncio.sleep(31)
        [entry] = journal.entries
    assert entry.appeared_late and entry.recovered and not entry.confirmed
    assert reconciled == ["1"]


@pytest.mark.parametrize("warning", ["marked", "keep"])
@pytest.mark.parametrize("which", [0, 1])
@on_virtual_time
async def test_a_warning_on_either_copy_of_an_entry_is_on_the_one_that_stays(which, warning):
    cluster = Cluster()
    async with cluster.journal() as journal:
        await add(journal)
    [(key, text)] = cluster.annotations(ENTRY).items()
    keys = [key, f"{key}0"]
    cluster.annotate(dict.fromkeys(keys, text) | {keys[which]: json.dumps(json.loads(text) | {warning: True})})
    async with cluster.journal():
        await asyncio.sleep(5)
    [record] = cluster.records()
    assert getattr(record, warning)


@on_virtual_time
async def test_entries_of_one_volume_that_differ_only_in_their_request_or_places_are_not_taken_for_copies():
    cluster = Cluster()
    async with cluster.journal() as journal:
        await add(journal, uid="1")
    [(key, text)] = cluster.annotations(ENTRY).items()
    cluster.annotate({f"{key}0": text.replace("fast", "slow"), f"{key}1": text.replace("us-east", "us-west")})
    async with cluster.journal() as journal:
        assert len(journal.of_claim("1")) == 3


@on_virtual_time
async def test_an_entry_whose_storing_is_cancelled_is_not_left_behind():
    cluster = Cluster()
    async with cluster.journal() as journal:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(journal.store_call(volume_request(), None, "1", Arrival.FIRST_TRY), 0.005)
        await asyncio.sleep(5)
        assert not journal.entries and not cluster.records() and not cluster.warnings


@on_virtual_time
async def test_an_entry_that_is_removed_by_hand_gets_its_claim_looked_at_and_ends_once_with_a_warning():
    cluster, reconciled, before = Cluster(), [], metric("csi_provisioner_journal_abandoned_total")
    async with cluster.journal() as journal:
        entry = await add(journal, uid="1")
        journal.claim_listeners.append(reconciled.append)
        cluster.annotate(dict.fromkeys(entry.stored.keys))
        await asyncio.sleep(31)
        assert reconciled == ["1"]
        for _ in range(2):
            journal.report(entry, Outcome.NO_PV)
    assert cluster.warnings == [("VolumeAbandoned", "data")]
    assert metric("csi_provisioner_journal_abandoned_total") == before + 1


@pytest.mark.parametrize("is_of_the_first_release", [False, True])
@on_virtual_time
async def test_an_entry_without_a_version_takes_that_of_its_page_only_from_the_first_release(is_of_the_first_release):
    cluster = Cluster()
    async with cluster.journal() as journal:
        await journal.store_call(volume_request(), None, "", Arrival.FIRST_TRY)
    if is_of_the_first_release:
        cluster.annotate({PAGE_UID: None})
    version = cluster.pages()[0]["metadata"]["resourceVersion"]
    async with cluster.journal() as journal:
        assert journal.entries[0].volumes_version == (version if is_of_the_first_release else "")


@on_virtual_time
async def test_only_parked_entries_give_way_and_a_table_that_they_share_counts_once():
    async with Cluster().journal(limits=Limits(orphan_bytes=25_000)) as journal:
        entries = [await add(journal, requirement=wide(seed)) for seed in (1, 2, 2, 3)]
        for number, entry in enumerate(entries):
            entry.stored.record = replace(entry.record, created=number)
            journal.note_disk_kept(entry)
        for entry in entries[:3]:
            journal.report(entry, Outcome.STALLED)
        await asyncio.sleep(6)
        assert journal.entries == entries[1:]


@on_virtual_time
async def test_the_metrics_tell_open_parked_unreadable_and_unprotected_entries_apart():
    def entries():
        return [metric("csi_provisioner_journal_entries", state=state) for state in ("open", "parked", "unreadable")]

    cluster = Cluster()
    async with cluster.journal() as journal:
        assert metric("csi_provisioner_journal_durable") == 1
        parked, *_ = [await add(journal, padding=padding) for padding in (0, 0, 250_000)]
        parked.stored.record = replace(parked.record, created=time.time() - 1000)
        journal.report(parked, Outcome.STALLED)
        cluster.annotate({f"{ENTRY}damaged": "{"})
        await asyncio.sleep(31)
        assert entries() == [2, 1, 1]
        assert metric("csi_provisioner_journal_unprotected_entries") == 1
        assert metric("csi_provisioner_journal_oldest_entry_age_seconds") == pytest.approx(1000, abs=60)
        assert metric("csi_provisioner_journal_durable") == 0
        cluster.annotate({f"{ENTRY}damaged": None})
        await asyncio.sleep(31)
        assert entries() == [2, 1, 0]


@pytest.mark.parametrize(("outcome", "seconds"), [(Outcome.REFUSED, 100), (Outcome.STALLED, 200)])
@on_virtual_time
async def test_a_source_waits_longer_for_a_copy_that_may_still_run_than_for_one_that_has_failed(outcome, seconds):
    async with Cluster().journal(timing=Timing(failed_copy=100, copy=200)) as journal:
        entry = await add(journal)
        journal.report(entry, outcome)
        for pause, is_needed in ((seconds - 1, True), (2, False)):
            await asyncio.sleep(pause)
            journal.expire_if_due(entry)
            assert entry.state.needs_source == is_needed
