"""The sidecar's peak memory when things go wrong. All of it is at default flags, with claims that wait at the start."""

import asyncio

from hack.bench import BenchError
from hack.bench.results import PEAK, Figures
from hack.bench.run import Run

_POLL_SECONDS = 2
_MOST_POLLS_WITHOUT_A_CALL = 45


def failing_with(code: str) -> tuple[str, ...]:
    """The driver's flags for errors that are long, and each different."""
    return f"--fault=CreateVolume:{code}", "--fault-length=600"


async def long_errors(run: Run, claims: int) -> Figures:
    """First the driver refuses each call. Then it answers INTERNAL, after which each claim keeps its journal entry."""
    await run.claims(claims)
    run.start_sidecar()
    calls = await _failed_calls(run, at_least=5 * claims)
    while_refused = run.sidecar.peak_memory()
    run.driver.kill()
    run.start_driver(*failing_with("INTERNAL"))
    await _failed_calls(run, at_least=calls + 3 * claims)
    return {
        "Peak while the driver refuses, MiB": while_refused,
        "Peak once each call may have made a disk, MiB": run.sidecar.peak_memory(),
    }


async def outage(run: Run, claims: int, seconds: float) -> Figures:
    """No call has an outcome. Then the driver works again, and the sidecar is killed while it catches up."""
    await run.claims(claims)
    run.start_sidecar()
    await _failed_calls(run, at_least=3 * claims)
    in_the_outage = run.sidecar.peak_memory()
    run.driver.kill()
    run.start_driver()
    await run.first_volume()
    await asyncio.sleep(seconds)
    at_its_end = run.sidecar.peak_memory()
    run.stop_sidecar()
    await asyncio.sleep(_POLL_SECONDS)  # Its last PVs must not pass for the next sidecar's.
    served_before = len(run.arrivals)
    run.start_sidecar()
    await asyncio.sleep(2 * seconds)
    if len(run.arrivals) == served_before:
        raise BenchError(f"No claim is served after the restart:\n{run.sidecar.child.log_tail(8)}")
    return {
        "Peak in the outage, MiB": in_the_outage,
        "Peak once it has ended, MiB": at_its_end,
        "Peak of a sidecar that then recovers the journal, MiB": run.sidecar.peak_memory(),
    }


async def wide_requests(run: Run, claims: int) -> Figures:
    """The driver is slow, so that as many calls are in flight as the sidecar allows."""
    names = await run.claims(claims)
    run.start_sidecar()
    await run.last_volume_of(names)
    moments = [arrival.moment for arrival in run.arrivals.values()]
    return {PEAK: run.sidecar.peak_memory(), "First to last PV, s": moments[-1] - moments[0]}


async def _failed_calls(run: Run, at_least: int) -> int:
    calls = idle_polls = 0
    while calls < at_least:
        await asyncio.sleep(_POLL_SECONDS)
        before, calls = calls, await run.calls_made()
        idle_polls = idle_polls + 1 if calls == before else 0
        if run.arrivals or idle_polls > _MOST_POLLS_WITHOUT_A_CALL:
            raise BenchError(f"The claims do not keep failing:\n{run.sidecar.child.log_tail(8)}")
    return calls
