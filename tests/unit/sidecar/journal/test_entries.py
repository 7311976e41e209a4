"""The journal's books, kept in memory as they are without permission for Leases."""

import asyncio
import gc
import random
from types import SimpleNamespace

import pytest

from provisioner.errors import Refusal
from provisioner.sidecar.journal import entries
from provisioner.sidecar.journal.entries import MAX_ENTRY_BYTES, PARKED_BYTES, Entry, Journal
from provisioner.sidecar.journal.pages import Pages
from provisioner.topology.requirement import Requirement
from tests.harness.journal import order


@pytest.fixture
def pages():
    made = Pages(None, "csi", "driver", "", "me", None)
    made.durable = False
    return made


@pytest.fixture
def warned():
    return []


@pytest.fixture
def journal(pages, warned):
    events = SimpleNamespace(warning=lambda about, reason, _: warned.append((about.name, reason)))
    return Journal(pages, events, None, refresh_seconds=3600)


def wide(seed, count):
    chance = random.Random(seed)
    return Requirement(tuple((("host", chance.randbytes(100).hex()),) for _ in range(count)))


async def test_a_request_that_is_too_long_is_refused_and_leaves_nothing(journal):
    with pytest.raises(Refusal, match="Shorten the parameters of class fast"):
        await journal.add(order(parameters={"x": "é" * (MAX_ENTRY_BYTES // 2)}), None, False, False)
    assert not journal.entries


@pytest.mark.parametrize(("shared", "abandoned"), [(True, 0), (False, 2)])
async def test_a_list_of_segments_counts_once_against_the_parked_quota(journal, pages, warned, shared, abandoned):
    for number in range(5):
        entry = await journal.add(order(str(number)), wide(0 if shared else number, 4000), False, False)
        assert PARKED_BYTES / 4 < sum(len(pages.text_of(key)) for key in entry.chunks) < PARKED_BYTES / 3.1
        journal.park(entry)
    assert warned == [(str(number), "VolumeAbandoned") for number in range(abandoned)]


@pytest.mark.parametrize("seed", range(3))
async def test_chunks_last_as_long_as_their_entries_and_then_nothing_is_left(journal, pages, monkeypatch, seed):
    monkeypatch.setattr(entries, "_TICK_SECONDS", 0)
    monkeypatch.setattr(pages, "refresh", lambda: asyncio.sleep(0))
    chance, chunks, tidying = random.Random(seed), set(), asyncio.create_task(journal.run())
    for _ in range(300):
        step = chance.choice([journal.remove, journal.park, None])
        if step and journal.entries:
            step(chance.choice(list(journal.entries.values())))
        else:
            chunks.update((await journal.add(order(), wide(chance.randrange(8), 20), False, False)).chunks)
        await asyncio.sleep(0)
        assert all(key in pages for entry in journal.entries.values() for key in (entry.key, *entry.chunks))

    for name in [entry.order.name for entry in journal.entries.values()]:
        journal.remove(*journal.of_volume(name))
    await asyncio.sleep(0.01)
    tidying.cancel()
    await asyncio.gather(tidying, return_exceptions=True)
    assert chunks
    assert not any(key in pages for key in chunks)
    assert not [kept for kept in gc.get_objects() if type(kept) is Entry and set(kept.chunks) & chunks]
