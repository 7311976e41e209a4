"""An event loop whose clock jumps to the next timer, so that tests of delays are exact and take no time."""

import asyncio
import functools
import selectors


class _Selector(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "Every task waits, and no timer is set"
        self.now += timeout
        return []


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._clock = _Selector()
        super().__init__(self._clock)

    def time(self):
        return self._clock.now

    def skip(self, seconds):
        """As when the process is paused: the time passes, and nothing runs."""
        self._clock.now += seconds


def now():
    return round(asyncio.get_running_loop().time(), 6)


def on_virtual_time(test):
    """Runs an async test from time 0, and fails it if it leaves a task behind."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        with asyncio.Runner(loop_factory=VirtualTimeLoop) as runner:
            runner.run(test(*args, **kwargs))
            assert not asyncio.all_tasks(runner.get_loop())

    return run
