"""The journal and its pages, on a virtual clock and an API server in memory."""

import asyncio
import json
import random
import tracemalloc
from pathlib import Path

import pytest
import uvloop
from msgspec.structs import replace

from provisioner.sidecar.journal.entry import Outcome, State
from provisioner.sidecar.journal.format import ENTRY, TABLE, read_entries
from provisioner.sidecar.journal.journal import JournalUnavailable
from provisioner.sidecar.journal.options import Limits
from provisioner.sidecar.journal.page import Page
from tests.unit.kube.virtual_time import now, on_virtual_time
from tests.unit.sidecar.journal.cluster import Cluster, add, add_many, names, wide


@on_virtual_time
async def test_a_page_of_version_1_is_recovered_whole():
    cluster = Cluster()
    sample = json.loads(Path(__file__).with_name("version-1.json").read_text())
    cluster.store.create("leases", sample, "csi")
    expected = [record for _, record in read_entries(sample["metadata"]["annotations"])]
    async with cluster.journal() as journal:
        await asyncio.sleep(300)
        assert [replace(entry.record, keep=False) for entry in journal.entries] == expected
        assert "noatime" not in str(cluster.pages())
        assert [entry.state for entry in journal.entries] == [State.UNVERIFIED] * 2
        assert cluster.recoverable() == names(journal.entries)


@on_virtual_time
async def test_what_cannot_be_read_is_kept_with_its_tables():
    cluster = Cluster()
    async with cluster.journal() as journal:
        await add(journal, requirement=wide(1))
    [(key, text)] = cluster.annotations(ENTRY).items()
    newer = {key: json.dumps(json.loads(text) | {"version": 2})}
    cluster.store.patch("leases", cluster.pages()[0]["metadata"]["name"], {"metadata": {"annotations": newer}}, "csi")
    kept = cluster.annotations(TABLE) | newer
    async with cluster.journal() as journal:
        journal.report(await add(journal, requirement=wide(2)), Outcome.PV_EXISTS)
        await asyncio.sleep(300)
    assert cluster.annotations(TABLE) | cluster.annotations(ENTRY) == kept
    assert [reason for reason, _ in cluster.warnings] == ["JournalEntryUnreadable"]


@pytest.mark.parametrize("seed", range(6))
@on_virtual_time
async def test_after_every_write_a_restart_would_find_each_entry_once_and_in_the_end_nothing_is_left(seed):
    cluster, chance, live, lost = Cluster(), random.Random(seed), {}, []
    cluster.store.watchers["leases"].append(lambda _: lost.extend(live.keys() - cluster.recoverable()))
    for _ in range(6):
        async with cluster.journal() as journal:
            for entry in journal.entries:
                if entry.request.name not in live:  # The crash came before its removal was written.
                    journal.report(entry, Outcome.PV_EXISTS)
            assert sorted(entry.request.name for entry in journal.entries) == sorted(live)
            for _ in range(8):
                if live and chance.random() < 0.4:
                    name = chance.choice(list(live))
                    del live[name]
                    journal.report(*journal.of_volume(name), Outcome.PV_EXISTS)
                else:
                    entry = await add(journal, requirement=wide(chance.randrange(4), 30), padding=20_000)
                    live[entry.request.name] = None
                await asyncio.sleep(chance.choice([0, 0.5, 1, 3]))
    assert not lost
    assert len(cluster.pages()) > 2

    live.clear()
    async with cluster.journal() as journal:
        for entry in journal.entries:
            journal.report(entry, Outcome.PV_EXISTS)
        await asyncio.sleep(200)
    assert not cluster.annotations(ENTRY) | cluster.annotations(TABLE)


@on_virtual_time
async def test_a_full_journal_holds_up_no_call_and_stores_the_entry_when_there_is_room():
    cluster = Cluster()
    async with cluster.journal(limits=Limits(pages=2)) as journal:
        stuck = await add_many(journal, 4, padding=110_000)
        assert journal.durable
        began = now()
        late = [await add(journal, padding=110_000) for _ in range(2)]
        assert now() == began
        assert not journal.durable
        assert [reason for reason, _ in cluster.warnings] == ["JournalUnavailable"]

        for entry in stuck:
            journal.report(entry, Outcome.PV_EXISTS)
        await asyncio.sleep(40)
        assert cluster.recoverable() == names(late)
        assert journal.durable


@on_virtual_time
async def test_a_request_larger_than_a_page_goes_ahead_unless_the_journal_is_required():
    async with Cluster().journal() as journal:
        await add(journal, padding=250_000)
        assert not journal.durable
    async with Cluster().journal(required=True) as journal:
        with pytest.raises(JournalUnavailable, match="Shorten the parameters of class fast"):
            await add(journal, padding=250_000)
        assert not journal.entries


@on_virtual_time
async def test_under_a_quota_of_one_page_durable_means_that_every_entry_is_stored():
    cluster = Cluster()
    cluster.refuse(403, lambda old, _: old is None and cluster.pages())
    async with cluster.journal() as journal:
        seen = set()
        for _ in range(10):
            await add_many(journal, 10, padding=3000)
            await asyncio.sleep(3)
            assert journal.durable == (cluster.recoverable() == names(journal.entries))
            seen.add(journal.durable)
        assert seen == {True, False}
        assert len(cluster.recoverable()) > 60


@pytest.mark.parametrize(("status", "patience"), [(403, 10), (422, 10), (500, 30)])
@on_virtual_time
async def test_claims_wait_only_once_for_writes_that_begin_to_fail(status, patience):
    cluster = Cluster()
    async with cluster.journal() as journal:
        first = await add(journal)
        cluster.refuse(status)
        began = now()
        await add(journal, "second")
        assert patience <= now() - began < patience + 3
        assert ("ProvisioningFailed", "second") in cluster.warnings
        began = now()
        await add(journal)
        assert now() == began
        assert not journal.durable

        # The first entry cannot be removed. Its disk may go, but its PV may not be let go with the disk kept.
        journal.report(first, Outcome.PV_EXISTS)
        await journal.wait_until_removed(first.request.name, deleting=True)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(journal.wait_until_removed(first.request.name, deleting=False), 600)

        cluster.store.admission.clear()
        await journal.wait_until_removed(first.request.name, deleting=False)
        await asyncio.sleep(5)
        assert journal.durable
        assert cluster.recoverable() == names(journal.entries)


@pytest.mark.parametrize(
    ("message", "patience"),
    [("etcdserver: request timed out", 30), ('Internal error occurred: failed calling webhook "slow.example.com"', 10)],
)
@on_virtual_time
async def test_the_time_that_a_failing_write_hangs_counts_towards_the_wait(message, patience):
    cluster = Cluster()
    async with cluster.journal() as journal:
        cluster.admission_seconds = 10
        cluster.refuse(500, message=message)
        began = now()
        await add(journal)
        assert patience <= now() - began < patience + 3


def test_two_deletions_can_wait_for_one_page_on_the_sidecars_own_event_loop():
    async def delete_both():
        cluster = Cluster()
        async with cluster.journal() as journal:
            entries = await asyncio.gather(add(journal), add(journal))
            for entry in entries:
                journal.report(entry, Outcome.PV_EXISTS)
            await asyncio.gather(*(journal.wait_until_removed(name, deleting=True) for name in names(entries)))
            assert not cluster.recoverable()

    uvloop.run(delete_both())


@on_virtual_time
async def test_no_call_goes_ahead_while_the_whole_api_server_is_away():
    cluster = Cluster()

    async def open_and_add():
        async with cluster.journal() as journal:
            cluster.away = True
            asyncio.get_running_loop().call_later(600, setattr, cluster, "away", False)
            return await add(journal)

    cluster.away = True
    asyncio.get_running_loop().call_later(600, setattr, cluster, "away", False)
    entry = await open_and_add()
    assert now() > 1200
    assert cluster.recoverable() == names([entry])
    assert "JournalUnavailable" not in dict(cluster.warnings)


@on_virtual_time
async def test_deleted_pages_and_tables_are_written_again_but_an_entry_removed_by_hand_is_not():
    cluster = Cluster()
    async with cluster.journal() as journal:
        kept, removed = await add_many(journal, 2, requirement=wide(1))
        for page in cluster.pages():
            cluster.store.delete("leases", page["metadata"]["name"], "csi")
        await asyncio.sleep(35)
        assert cluster.recoverable() == names([kept, removed])

        gone = dict.fromkeys([*removed.stored.keys, *cluster.annotations(TABLE)])
        for page in cluster.pages():
            cluster.store.patch("leases", page["metadata"]["name"], {"metadata": {"annotations": gone}}, "csi")
        await asyncio.sleep(35)
        assert cluster.recoverable() == names([kept])
        assert (kept.state, removed.state) == (State.OPEN, State.WITHDRAWN)


@on_virtual_time
async def test_an_entry_removed_by_hand_holds_up_the_deletion_of_its_volume_until_it_ends():
    cluster = Cluster()
    async with cluster.journal() as journal:
        entry = await add(journal)
        name = entry.request.name
        cluster.annotate(dict.fromkeys(entry.stored.keys))
        await asyncio.sleep(35)
        assert (entry.state, entry.stored.keys) == (State.WITHDRAWN, ())

        deletion = asyncio.create_task(journal.wait_until_removed(name, deleting=True))
        await asyncio.sleep(5)
        assert not deletion.done()
        assert journal.of_volume(name) == [entry]

        journal.report(entry, Outcome.PV_EXISTS)
        await asyncio.wait_for(deletion, 5)
        assert not journal.of_volume(name)


@on_virtual_time
async def test_parked_entries_of_deleted_claims_give_way_and_the_oldest_goes_first():
    cluster = Cluster()
    async with cluster.journal(limits=Limits(orphan_bytes=50_000)) as journal:
        entries = [await add(journal, str(number), padding=20_000) for number in range(5)]
        for number, entry in enumerate(entries):
            entry.stored.record = replace(entry.stored.record, created=number)
            journal.report(entry, Outcome.STALLED)
            if number:
                journal.note_disk_unused(entry)
        await asyncio.sleep(40)
    assert sorted(cluster.warnings) == [("VolumeAbandoned", "1"), ("VolumeAbandoned", "2")]
    async with cluster.journal() as journal:
        found = {entry.request.claim.name: entry.record.claim_gone for entry in journal.entries}
    assert found == {"0": False, "3": True, "4": True}


@on_virtual_time
async def test_a_claim_beside_stuck_ones_costs_etcd_little():
    cluster = Cluster()
    async with cluster.journal() as journal:
        for _ in range(80):
            await add(journal)
            await asyncio.sleep(0.2)
        before = cluster.written_bytes
        for _ in range(100):
            journal.report(await add(journal), Outcome.PV_EXISTS)
            await asyncio.sleep(0.2)
    assert (cluster.written_bytes - before) / 100 < 6_000


@on_virtual_time
async def test_the_texts_of_lingering_entries_are_not_kept_in_memory():
    cluster = Cluster()
    tracemalloc.start()
    async with cluster.journal() as journal:
        await add_many(journal, 100, padding=10_000)
        await asyncio.sleep(5)
        assert journal.durable
        snapshot = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/journal/format.py")])
    tracemalloc.stop()
    assert sum(trace.size for trace in snapshot.traces) < 100_000 < len("".join(cluster.annotations().values())) / 10


@on_virtual_time
async def test_large_pages_take_turns_and_a_new_claim_does_not_wait_for_them():
    cluster = Cluster()
    async with cluster.journal() as journal:
        entries = [await add(journal, padding=40_000) for _ in range(14)]
        await asyncio.sleep(5)
        cluster.admission_seconds = 1
        began = now()
        marks = asyncio.gather(*map(journal.mark, entries))
        await asyncio.sleep(0.2)
        await add(journal)
        added_after = now() - began
        await marks
        assert added_after < 1.5 and now() - began > 3
    assert sum(record.marked for record in cluster.records()) == len(entries)


@on_virtual_time
async def test_writes_that_hang_do_not_make_claims_wait_for_one_page_after_another():
    cluster = Cluster()
    async with cluster.journal() as journal:
        entries = [await add(journal, padding=40_000) for _ in range(14)]
        await asyncio.sleep(5)
        cluster.admission_seconds = 15
        cluster.refuse(500, message="etcdserver: request timed out")
        began = now()
        await asyncio.gather(*map(journal.mark, entries), add(journal, requirement=wide(1)))
        assert 30 <= now() - began < 45


@on_virtual_time
async def test_a_long_outage_costs_etcd_a_few_times_what_it_stores():
    cluster = Cluster()
    async with cluster.journal() as journal:
        entries = [entry for _ in range(40) for entry in await add_many(journal, 96)]
        await asyncio.sleep(5)
        assert journal.durable
        random.Random(1).shuffle(entries)
        for entry in entries:
            await journal.mark(entry)
            journal.report(entry, Outcome.PV_EXISTS)
            await asyncio.sleep(0.01)
        await asyncio.sleep(5)
    assert not cluster.annotations(ENTRY)
    assert cluster.written_bytes / len(entries) < 5_000


@on_virtual_time
async def test_a_mark_is_stored_on_each_entry_of_the_volume_and_on_no_other():
    cluster = Cluster()
    async with cluster.journal() as journal:
        first = await add(journal, uid="1")
        await add(journal, uid="1", requirement=None)
        await add(journal, uid="2")
        await journal.mark(first)
    assert sorted((record.request.claim.uid, record.marked) for record in cluster.records()) == [
        ("1", True),
        ("1", True),
        ("2", False),
    ]
    async with cluster.journal() as journal:
        assert [entry.may_have_had_volume for entry in journal.of_claim("1")] == [True, True]


@on_virtual_time
async def test_a_large_page_is_marked_at_once_and_an_entry_that_fails_again_loses_its_mark():
    cluster = Cluster()
    async with cluster.journal() as journal:
        served, failing, *_ = await add_many(journal, 96)
        await asyncio.sleep(60)
        await journal.mark(served)
        assert all(record.marked for record in cluster.records())
        with journal.writing_volume(served):
            assert not failing.may_have_had_volume
        for entry in (served, failing):
            journal.call_failed(entry, Outcome.UNKNOWN)
        await asyncio.sleep(60)
    assert [record.request for record in cluster.records() if not record.marked] == [failing.request]


@on_virtual_time
async def test_a_mark_on_one_copy_of_an_entry_counts():
    cluster = Cluster()
    async with cluster.journal() as journal:
        await add(journal)
    [(key, text)] = cluster.annotations(ENTRY).items()
    copy = {f"{key}0": json.dumps(json.loads(text) | {"marked": True})}
    cluster.store.patch("leases", cluster.pages()[0]["metadata"]["name"], {"metadata": {"annotations": copy}}, "csi")
    async with cluster.journal() as journal:
        [entry] = journal.entries
        assert entry.may_have_had_volume


@pytest.mark.parametrize("restored", [False, True])
@on_virtual_time
async def test_an_entry_from_a_backup_is_kept_in_every_later_run(restored):
    cluster = Cluster()
    async with cluster.journal() as journal:
        await add(journal)
    if restored:
        [page] = cluster.pages()
        cluster.store.delete("leases", page["metadata"]["name"], "csi")
        cluster.store.create("leases", page, "csi")
    for _ in range(2):
        async with cluster.journal() as journal:
            assert [entry.record.keep for entry in journal.entries] == [restored]


@pytest.mark.parametrize(("seconds_before_page", "restored"), [(-5, False), (0.5, False), (5, True)])
def test_a_page_that_does_not_name_its_uid_is_judged_by_its_age(seconds_before_page, restored):
    page = Page("page", {"metadata": {"creationTimestamp": "1970-01-01T00:01:40Z"}})
    assert page.was_restored(100 - seconds_before_page) is restored


@on_virtual_time
async def test_pages_that_cannot_be_listed_are_read_by_name():
    cluster = Cluster()
    async with cluster.journal() as journal:
        entry = await add(journal)
    cluster.lists_fail = True
    async with cluster.journal() as journal:
        assert names(journal.entries) == {entry.request.name}
        assert journal.durable
