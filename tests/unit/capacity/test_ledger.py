import random

from provisioner.capacity.ledger import Ledger
from provisioner.capacity.objects import Record, Room, Slot

SLOT = Slot("fast", ())


def version(number):
    return Record(SLOT, "csisc-1", str(number), Room(number, None), "", b"")


def test_the_last_write_stands_however_the_watch_and_the_replies_interleave():
    for seed in range(200):
        chance, ledger, shown = random.Random(seed), Ledger(), 0
        for number in range(1, 10):
            over = next(iter(ledger.of(SLOT)), None)
            for replied in (False, True):
                if replied:
                    ledger.wrote(version(number), over, now=0)
                while shown < number and chance.random() < 0.3:
                    shown += 1
                    ledger.saw(version(shown))
            assert ledger.of(SLOT) == (version(number),), seed


def test_a_later_change_by_someone_else_wins_over_our_write():
    for reply_first in (True, False):
        ledger = Ledger()
        ledger.saw(version(1))
        if reply_first:
            ledger.wrote(version(2), version(1), now=0)
        ledger.saw(version(3))
        if not reply_first:
            ledger.wrote(version(2), version(1), now=0)
        assert ledger.of(SLOT) == (version(3),)


def test_a_write_that_the_watch_never_shows_is_forgotten_in_time():
    ledger = Ledger()
    ledger.wrote(version(1), None, now=10)
    ledger.expire(before=5, watched={})
    assert ledger.of(SLOT) == (version(1),)
    ledger.expire(before=15, watched={})
    assert not ledger.slots
