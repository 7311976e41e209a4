"""Runs one history on a virtual clock. The clocks of the `time` module follow it for as long as the history lasts."""

import asyncio
import logging
import random
import time
from unittest.mock import patch

from provisioner import metrics
from tests.simulation import faults
from tests.simulation.faults import Violation
from tests.simulation.pausing import PausingLoop
from tests.simulation.world import World

EPOCH = 1_800_000_000
_CallMetrics = metrics.CallMetrics


class _FailOnError(logging.Handler):
    """The sidecar survives an unexpected exception and logs it. Here, that fails the history."""

    def __init__(self, world):
        super().__init__(logging.ERROR)
        self._world = world

    def emit(self, record):
        if record.exc_info:
            self._world.fail(faults.EXCEPTION, self.format(record))


def play(plot, seed=0):
    """Returns the first Violation, or None."""
    random.seed(seed)
    with asyncio.Runner(loop_factory=PausingLoop) as runner:
        clock = runner.get_loop().time
        with (
            patch.object(time, "monotonic", clock),
            patch.object(time, "time", lambda: EPOCH + clock()),
            patch.object(time, "time_ns", lambda: int((EPOCH + clock()) * 1e9)),
            # The labels of a metric are fixed for a process, but histories differ in whether their driver migrates.
            patch.object(metrics, "CallMetrics", lambda name, migrates: _CallMetrics(name, migrates=False)),
        ):
            return runner.run(_play(plot, seed))


async def _play(plot, seed):
    world = World(seed)
    handler = _FailOnError(world)
    logging.getLogger().addHandler(handler)
    playing = asyncio.create_task(plot(world))
    try:
        await asyncio.wait([playing, world.violation], return_when=asyncio.FIRST_COMPLETED)
        return world.violation.result() if world.violation.done() else playing.result()
    except Violation as violation:
        return violation
    finally:
        logging.getLogger().removeHandler(handler)
        world.kill_all()
