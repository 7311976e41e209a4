"""What the journal may promise while a page's write is unanswered, in conflict, or changed on its way."""

import asyncio
from types import SimpleNamespace

import pytest

from provisioner.kube.transport import Reply
from provisioner.sidecar.journal.entry import Outcome, State
from provisioner.sidecar.journal.format import ENTRY, JOURNAL_LABEL, TABLE, WRITER
from provisioner.sidecar.journal.journal import JournalUnavailable
from provisioner.sidecar.journal.options import Limits
from provisioner.sidecar.journal.page import Page
from tests.unit.kube.virtual_time import now, on_virtual_time
from tests.unit.sidecar.journal.cluster import Cluster, add, add_many, names, wide

KEY = f"{ENTRY}1"


def lease(version, annotations, uid="1"):
    return {"metadata": {"uid": uid, "resourceVersion": str(version), "annotations": annotations}}


def page_with_an_entry():
    page = Page("page")
    page.merge(lease(1, {KEY: "old"}))
    return page


async def is_waiting(awaitable, seconds):
    try:
        await asyncio.wait_for(awaitable, seconds)
    except TimeoutError:
        return True
    return False


def test_a_key_that_an_unanswered_write_may_have_added_is_still_to_be_removed():
    page = Page("page", lease(1, {}))
    page.put(KEY, "text")
    page.begin_write()
    page.remove(KEY)
    page.begin_write()
    assert page.may_hold(KEY) and page.differs
    assert page.merge(lease(2, {KEY: "text"})) == ([], [])
    assert page.may_hold(KEY) and page.begin_write() == {}
    page.end_write(lease(3, {}))
    assert not page.may_hold(KEY) and not page.differs


def test_a_key_that_an_unanswered_write_may_have_removed_does_not_count_as_stored():
    page = page_with_an_entry()
    page.remove(KEY)
    assert not page.holds(KEY)
    page.begin_write()
    page.put(KEY, "old")
    assert not page.holds(KEY) and not page.is_current(KEY)
    assert page.merge(lease(2, {})) == ([], [])
    assert page.wanted == {KEY: "old"}


def test_a_text_that_an_unanswered_write_may_have_replaced_is_in_doubt_until_the_version_changes():
    page = page_with_an_entry()
    page.put(KEY, "new")
    assert not page.is_current(KEY)
    page.begin_write()
    page.put(KEY, "old")
    page.begin_write()
    page.merge(lease(1, {KEY: "old"}))
    assert page.differs and not page.is_current(KEY)
    page.merge(lease(2, {KEY: "old"}))
    assert page.is_current(KEY) and not page.differs


def test_an_entry_that_is_missing_from_a_new_lease_of_the_same_name_was_not_removed_by_hand():
    page = page_with_an_entry()
    assert page.merge(lease(2, {}, uid="2")) == ([], [])
    assert page.wanted == {KEY: "old"} and page.differs


@on_virtual_time
async def test_an_entry_that_ends_while_its_write_is_unanswered_holds_up_the_deletion_until_it_is_removed():
    cluster = Cluster()
    async with cluster.journal() as journal:
        cluster.loses_replies = True
        adding = asyncio.create_task(add(journal, uid="1"))
        await asyncio.sleep(0.05)
        cluster.away, cluster.loses_replies = True, False
        assert cluster.recoverable() == {"pvc-1"}
        adding.cancel()
        assert await is_waiting(journal.wait_until_removed("pvc-1", deleting=True), 60)
        cluster.away = False
        await journal.wait_until_removed("pvc-1", deleting=True)
        assert not cluster.recoverable() and not journal.entries


@on_virtual_time
async def test_an_entry_whose_write_was_rejected_holds_up_nothing():
    cluster = Cluster()
    async with cluster.journal() as journal:
        cluster.refuse(403)
        journal.report(await add(journal, uid="1"), Outcome.PV_EXISTS)
        assert not await is_waiting(journal.wait_until_removed("pvc-1", deleting=False), 1)


@on_virtual_time
async def test_a_deletion_waits_for_a_live_entry_until_that_is_known_to_be_of_another_disk():
    async with Cluster().journal() as journal:
        entry = await add(journal, uid="1")
        deletion = asyncio.create_task(journal.wait_until_removed("pvc-1", deleting=True))
        await asyncio.sleep(100)
        assert not deletion.done()
        journal.report(entry, Outcome.FOREIGN_PV)
        assert not await is_waiting(deletion, 0.1)


@pytest.mark.parametrize(("padding", "deleting", "seconds"), [(0, True, 0), (0, False, 1), (20_000, True, 1)])
@on_virtual_time
async def test_a_removal_that_is_waited_for_is_written_within_a_second(padding, deleting, seconds):
    cluster = Cluster()
    async with cluster.journal() as journal:
        ended, *others = await add_many(journal, 3, padding=padding)
        await asyncio.sleep(60)
        journal.report(ended, Outcome.PV_EXISTS)
        began = now()
        await journal.wait_until_removed(ended.request.name, deleting=deleting)
        assert now() - began == pytest.approx(seconds, abs=0.1)
        assert cluster.recoverable() == names(others)


@on_virtual_time
async def test_a_page_that_is_refused_holds_up_neither_a_mark_nor_a_stop_nor_a_retained_volume():
    cluster = Cluster()
    async with cluster.journal() as journal:
        entry = await add(journal, uid="1", reclaim_policy="Retain")
        cluster.refuse(403)
        assert not await is_waiting(journal.mark(entry), 15)
        journal.report(entry, Outcome.PV_EXISTS)
        assert not await is_waiting(journal.wait_until_removed("pvc-1", deleting=False), 1)
        assert not await is_waiting(journal.flush(), 1)


@on_virtual_time
async def test_a_mark_waits_for_the_api_server_however_long_it_is_away():
    cluster = Cluster()
    async with cluster.journal() as journal:
        entry = await add(journal)
        cluster.away = True
        for _ in range(2):
            assert await is_waiting(journal.mark(entry), 60)
        cluster.away = False
        assert not await is_waiting(journal.mark(entry), 3)
        assert [record.marked for record in cluster.records()] == [True]


@on_virtual_time
async def test_a_flush_writes_a_removal_at_once():
    cluster = Cluster()
    async with cluster.journal() as journal:
        journal.report(await add(journal), Outcome.PV_EXISTS)
        assert not await is_waiting(journal.flush(), 0.1)
        assert not cluster.records()


@on_virtual_time
async def test_a_write_after_a_conflict_keeps_what_others_have_put_on_the_page():
    earlier, cluster = Cluster(), Cluster()
    async with earlier.journal() as journal:
        await add(journal, uid="1")
    async with cluster.journal(labels={"team": "storage"}) as journal:
        cluster.annotate(earlier.annotations(ENTRY) | {"example.com/note": "mine"})
        assert not await is_waiting(add(journal, uid="2"), 0.1)
        assert cluster.recoverable() == names(journal.entries) == {"pvc-1", "pvc-2"}
    assert cluster.annotations("example.com/") == {"example.com/note": "mine"}
    assert cluster.pages()[0]["metadata"]["labels"]["team"] == "storage"


@pytest.mark.parametrize("seconds_until_write", [0, 40])
@on_virtual_time
async def test_a_former_leader_does_not_write_over_its_successor(seconds_until_write):
    """It learns of the successor's write from a conflict, or from its next list."""
    cluster, leading = Cluster(), asyncio.Event()
    leading.set()
    async with cluster.journal(SimpleNamespace(term=3, confirm=leading.wait)) as journal:
        assert (await add(journal, uid="1")).record.term == 3
        leading.clear()
        cluster.annotate({WRITER: "successor/1"})
        await asyncio.sleep(seconds_until_write)
        assert await is_waiting(add(journal, uid="2"), 60)
        assert cluster.recoverable() == {"pvc-1"}


@on_virtual_time
async def test_a_new_run_writes_each_page_so_that_late_writes_of_the_last_run_fail():
    cluster = Cluster()
    async with cluster.journal() as journal:
        await add(journal, requirement=wide(1))
    for page in cluster.pages():
        cluster.store.patch(
            "leases", page["metadata"]["name"], {"metadata": {"annotations": {WRITER: "last/1"}}}, "csi"
        )
    async with cluster.journal():
        assert [page["metadata"]["annotations"][WRITER] for page in cluster.pages()] == ["me/1", "me/1"]


@pytest.mark.parametrize(("node", "pages"), [("", 1), ("a-1", 0)])
@on_virtual_time
async def test_only_a_central_sidecar_makes_a_page_before_its_first_claim(node, pages):
    cluster = Cluster()
    async with cluster.journal(node=node) as journal:
        assert len(cluster.pages()) == pages and journal.durable
        assert not await is_waiting(add(journal, uid="1"), 0.1)
        assert cluster.recoverable() == {"pvc-1"}


@pytest.mark.parametrize(
    ("field", "prefix"), [("labels", JOURNAL_LABEL), ("annotations", ENTRY), ("annotations", WRITER)]
)
@on_virtual_time
async def test_a_page_that_an_admission_policy_strips_does_not_count_as_durable(field, prefix):
    def strip(_plural, _old, new):
        new["metadata"][field] = {key: text for key, text in new["metadata"][field].items() if prefix not in key}

    cluster = Cluster()
    async with cluster.journal() as journal:
        cluster.store.admission.append(strip)
        assert not await is_waiting(add(journal), 15)
        await asyncio.sleep(15)
        assert not journal.durable


@on_virtual_time
async def test_a_list_that_a_write_has_overtaken_withdraws_no_entry():
    class SlowLists(Cluster):
        async def exchange(self, request, authorization):
            reply = await super().exchange(request, authorization)
            await asyncio.sleep(5 if "labelSelector" in request.target else 0)
            return reply

    async with SlowLists().journal() as journal:
        await asyncio.sleep(32)
        entry = await add(journal)
        await asyncio.sleep(10)
        assert entry.state is State.OPEN and journal.durable


@on_virtual_time
async def test_an_entry_is_withdrawn_only_with_its_last_copy_and_a_copy_of_an_ended_one_is_removed():
    cluster = Cluster()
    async with cluster.journal() as journal:
        entry = await add(journal)
        [(key, text)] = cluster.annotations(ENTRY).items()
        cluster.annotate({key: None, f"{key}0": text})
        await asyncio.sleep(35)
        assert journal.entries == [entry] and entry.state is State.OPEN

        cluster.annotate({f"{key}1": text})
        journal.report(entry, Outcome.PV_EXISTS)
        await journal.wait_until_removed(entry.request.name, deleting=True)
        assert not journal.entries and not cluster.records()


@on_virtual_time
async def test_an_entry_is_stored_after_its_table_and_the_table_stays_until_the_entry_is_gone():
    cluster, unreadable = Cluster(), []
    cluster.store.watchers["leases"].append(
        lambda _: unreadable.extend(record for record in cluster.records() if isinstance(record, Exception))
    )
    async with cluster.journal() as journal:
        entry = await add(journal, requirement=wide(1))
        assert cluster.recoverable() == names([entry])
        cluster.refuse(403, lambda _, new: new["metadata"]["name"].endswith("-0"))
        journal.report(entry, Outcome.PV_EXISTS)
        await asyncio.sleep(200)
        assert cluster.annotations(TABLE)
        cluster.store.admission.clear()
        await asyncio.sleep(200)
    assert not unreadable and not cluster.annotations(TABLE)


def test_a_pages_size_counts_the_bytes_of_what_it_is_to_hold():
    page = page_with_an_entry()
    page.put(KEY, "é")
    assert page.size == len(KEY) + 2
    page.remove(KEY)
    assert page.size == 0


@pytest.mark.parametrize(("status", "seconds"), [(403, 0), (500, 10)])
@on_virtual_time
async def test_pages_that_cannot_be_read_are_not_written_and_are_recovered_as_soon_as_they_can(status, seconds):
    cluster = Cluster()
    async with cluster.journal() as journal:
        await add(journal, uid="1")
    cluster.status_of_reads, pages, began = status, cluster.pages(), now()
    async with cluster.journal() as journal:
        assert seconds <= now() - began < seconds + 6 and not journal.durable
        assert not await is_waiting(add(journal, uid="2", requirement=wide(1)), 0.1)
        await asyncio.sleep(3)
        assert cluster.pages() == pages and not journal.durable
        cluster.status_of_reads = None
        await asyncio.sleep(8)
        assert cluster.recoverable() == names(journal.entries) == {"pvc-1", "pvc-2"} and journal.durable


@pytest.mark.parametrize(("status", "is_durable"), [(403, False), (500, True)])
@on_virtual_time
async def test_a_journal_stops_being_durable_when_it_may_no_longer_be_listed(status, is_durable):
    cluster = Cluster()
    async with cluster.journal() as journal:
        await add(journal)
        cluster.status_of_reads = status
        await asyncio.sleep(31)
        assert journal.durable == is_durable


@pytest.mark.parametrize(("trouble", "words"), [("full", "journal is full"), ("refused", "create and update Leases")])
@on_virtual_time
async def test_a_required_journal_says_why_it_cannot_store_an_entry(trouble, words):
    cluster = Cluster()
    if trouble == "refused":
        cluster.refuse(403)
    async with cluster.journal(required=True, limits=Limits(pages=1)) as journal:
        with pytest.raises(JournalUnavailable, match=words):
            for _ in range(2):
                await add(journal, padding=200_000)


@on_virtual_time
async def test_a_refusal_is_doubted_only_if_writes_have_worked_and_none_was_refused_lately():
    cluster = Cluster()
    async with cluster.journal() as journal:
        for quiet_seconds, is_doubted in ((0, True), (0, False), (600, True)):
            await asyncio.sleep(quiet_seconds)
            await add(journal)
            cluster.refuse(403)
            began = now()
            await add(journal)
            assert (now() - began >= 10) == is_doubted
            cluster.store.admission.clear()
            await asyncio.sleep(40)
            assert journal.durable


@on_virtual_time
async def test_an_entry_that_waits_for_its_first_write_does_not_count_as_unprotected():
    cluster = Cluster()
    async with cluster.journal() as journal:
        cluster.admission_seconds = 1
        adding = asyncio.create_task(add(journal))
        await asyncio.sleep(0.5)
        assert journal.entries and journal.durable and not adding.done()
        await adding


@on_virtual_time
async def test_an_entry_that_ends_before_its_batch_is_written_is_never_stored():
    cluster = Cluster()
    async with cluster.journal() as journal:
        adding = asyncio.create_task(add_many(journal, 1))
        await asyncio.sleep(0.1)
        journal.report(*journal.entries, Outcome.PV_EXISTS)
        await adding
        await asyncio.sleep(5)
        assert not cluster.records()


@on_virtual_time
async def test_an_entry_whose_table_is_lost_is_not_durable_until_that_is_written_again():
    cluster = Cluster()
    async with cluster.journal() as journal:
        await add(journal, requirement=wide(1))
        gone = dict.fromkeys(cluster.annotations(TABLE))
        cluster.store.patch(
            "leases", cluster.pages()[1]["metadata"]["name"], {"metadata": {"annotations": gone}}, "csi"
        )
        cluster.refuse(403, lambda _, new: TABLE in "".join(new["metadata"]["annotations"]))
        await asyncio.sleep(45)
        assert not journal.durable
        cluster.store.admission.clear()
        await asyncio.sleep(45)
        assert journal.durable and cluster.recoverable() == names(journal.entries)


@on_virtual_time
async def test_a_move_whose_copy_cannot_be_written_leaves_the_entry_where_it_is():
    cluster = Cluster()
    async with cluster.journal() as journal:
        cluster.refuse(500, lambda _, new: not new["metadata"]["name"].endswith("-0"))
        entry = await add(journal, padding=40_000)
        for _ in range(10):
            await asyncio.sleep(4)
            assert cluster.recoverable() == names([entry])


@on_virtual_time
async def test_a_recovered_entry_that_is_removed_by_hand_is_withdrawn():
    cluster = Cluster()
    async with cluster.journal() as journal:
        await add(journal)
    async with cluster.journal() as journal:
        cluster.annotate(dict.fromkeys(cluster.annotations(ENTRY)))
        await asyncio.sleep(31)
        assert [entry.state for entry in journal.entries] == [State.WITHDRAWN]


@on_virtual_time
async def test_a_mark_is_written_at_once_and_a_quiet_journal_writes_nothing():
    cluster = Cluster()
    async with cluster.journal() as journal:
        assert not await is_waiting(journal.mark(await add(journal)), 0.1)
        pages = cluster.pages()
        await asyncio.sleep(100)
        assert cluster.pages() == pages


@on_virtual_time
async def test_a_mark_does_not_wait_for_the_copy_that_a_move_has_given_up():
    cluster = Cluster()
    async with cluster.journal() as journal:
        entry = await add(journal, padding=40_000)
        while len(entry.stored.keys) < 2 or entry.stored.keys[0] in cluster.annotations(ENTRY):
            await asyncio.sleep(0.1)
        assert not await is_waiting(journal.mark(entry), 0.1)
        assert [record.marked for record in cluster.records()] == [True]


@on_virtual_time
async def test_pages_that_may_be_read_but_not_listed_are_no_journal():
    class Unlistable(Cluster):
        async def exchange(self, request, authorization):
            if "labelSelector" in request.target:
                return Reply(403, b"{}")
            return await super().exchange(request, authorization)

    async with Unlistable().journal(required=True) as journal:
        with pytest.raises(JournalUnavailable, match="Cannot list leases"):
            await add(journal)
