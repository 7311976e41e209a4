import random

from provisioner.sidecar.capacity.objects import CapacityRecord, Sizes, Target
from provisioner.sidecar.capacity.write_cache import WriteCache

TARGET = Target("fast", ())


def version(number):
    return CapacityRecord(TARGET, "csisc-1", str(number), Sizes(number, None), "", b"")


def test_the_last_write_stands_however_the_watch_and_the_replies_interleave():
    for seed in range(200):
        chance, write_cache, shown = random.Random(seed), WriteCache(), 0
        for number in range(1, 10):
            over = next(iter(write_cache.of(TARGET)), None)
            for replied in (False, True):
                if replied:
                    write_cache.wrote(version(number), over, now=0)
                while shown < number and chance.random() < 0.3:
                    shown += 1
                    write_cache.saw(version(shown))
            assert write_cache.of(TARGET) == (version(number),), seed


def test_a_later_change_by_someone_else_wins_over_our_write():
    for reply_first in (True, False):
        write_cache = WriteCache()
        write_cache.saw(version(1))
        if reply_first:
            write_cache.wrote(version(2), version(1), now=0)
        write_cache.saw(version(3))
        if not reply_first:
            write_cache.wrote(version(2), version(1), now=0)
        assert write_cache.of(TARGET) == (version(3),)


def test_a_write_that_the_watch_never_shows_is_forgotten_in_time():
    write_cache = WriteCache()
    write_cache.wrote(version(1), None, now=10)
    write_cache.expire(before=5, watched={})
    assert write_cache.of(TARGET) == (version(1),)
    write_cache.expire(before=15, watched={})
    assert not write_cache.targets
