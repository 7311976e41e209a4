"""Converts many PVs: a few at a time, and with `--wait` each one as its pod restarts.

A StatefulSet replaces a pod at once, so its PV is never free by itself. With `--wait`, a PV is therefore held as soon
as its pods begin to terminate. The next pod stays Pending until the volume is detached and converted.

No conversion is ever cancelled. A run that is told to stop starts no more, lifts the holds on PVs that are still in
use, and finishes the others.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress

from provisioner.errors import Refusal
from provisioner.kube.api.types import Volume
from provisioner.kube.errors import ApiError
from provisioner.repair.upgrade.converter import RUN_AGAIN, Converter, InUse, NotBound, Patience, Retained
from provisioner.repair.upgrade.results import Result, Status
from provisioner.repair.upgrade.usage import Usage, Use, User
from provisioner.repair.upgrade.vendor_keys import Ineligible

# Also the most PVs that a killed run leaves missing, apart from those that --wait has taken from restarting pods.
_AT_ONCE = 8
_PAUSE_SECONDS = 1  # For the informers to learn what the check before a conversion has found.


def _failure(volume: Volume, status: Status, error: Refusal | ApiError) -> Result:
    if isinstance(error, ApiError):
        return Result.failed(volume, status, error, f"Mend that. {RUN_AGAIN}")
    if isinstance(error, InUse):
        return Result(volume, Status.IN_USE, error.cause, error.remedy, error.detail)
    return Result.refused(volume, Status.SKIPPED if isinstance(error, Ineligible) else status, error)


class Batch:
    """`done` is told each PV's result. `usage` is needed only to wait for PVs, and must then be kept current."""

    def __init__(
        self, converter: Converter, usage: Usage | None, patience: Patience, done: Callable[[Result], None]
    ) -> None:
        self._converter = converter
        self._usage = usage
        self._patience = patience
        self._done = done
        self._slots = asyncio.Semaphore(_AT_ONCE)
        self._wake_ups: list[asyncio.Event] = []
        self.stopped = False

    async def resume(self, volumes: Sequence[Volume]) -> None:
        """Undoes or finishes what an earlier run has left."""
        await self._run_all(map(self._resume, volumes))

    async def convert(self, planned: Sequence[Result]) -> None:
        await self._run_all(map(self._convert_when_free if self._usage else self._convert_in_turn, planned))

    async def _run_all(self, jobs: Iterable[Awaitable[Result]]) -> None:
        async def report(job: Awaitable[Result]) -> None:
            self._done(await job)

        tasks = [asyncio.create_task(report(job)) for job in jobs]
        try:
            await asyncio.shield(asyncio.gather(*tasks))
        except BaseException:
            self._stop()
            await asyncio.gather(*tasks, return_exceptions=True)
            raise

    def _stop(self) -> None:
        self.stopped = True
        for wake_up in self._wake_ups:
            wake_up.set()

    async def _resume(self, volume: Volume) -> Result:
        name = volume.metadata.name
        try:
            async with self._slots:
                if await self._converter.undo(name):
                    return Result(volume, Status.RESUMED, "An earlier run had begun to convert the PV. That is undone.")
                await self._converter.recreate(name)
            await self._converter.restore(name)
        except (Refusal, ApiError) as error:
            return self._after_deletion(volume, error)
        return Result(volume, Status.RESUMED, "An earlier run had deleted the PV. It is back, with its claim.")

    async def _convert_in_turn(self, planned: Result) -> Result:
        async with self._slots:
            result = self._postponed(planned) if self.stopped else await self._convert(planned)
        return result or await self._restore(planned)

    async def _convert_when_free(self, planned: Result) -> Result:
        assert self._usage
        usage = self._usage
        wake_up = asyncio.Event()
        self._wake_ups.append(wake_up)
        usage.notify(planned.volume, wake_up)

        async def wait_until(holds: Callable[[frozenset[User]], bool]) -> None:
            while not self.stopped and not holds(usage.users_of(planned.volume)):
                await wake_up.wait()
                wake_up.clear()

        def all_ending(users: frozenset[User]) -> bool:
            return all(user.use is Use.ENDING for user in users) and not (users and users <= outlasted_a_hold)

        async def wait_for_detach() -> None:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._patience.hold):
                    await wait_until(lambda users: not users or any(user.use is Use.RUNNING for user in users))

        outlasted_a_hold: frozenset[User] = frozenset()
        while True:
            await wait_until(all_ending)
            if usage.users_of(planned.volume) and not self.stopped:
                # The hold cannot wait for a slot: it must be there before the next pod is.
                result = await self._convert(planned, wait_for_detach) or await self._restore(planned)
            else:
                result = await self._convert_in_turn(planned)
            if result.status is not Status.IN_USE or self.stopped:
                return result
            outlasted_a_hold = usage.users_of(planned.volume)
            await asyncio.sleep(_PAUSE_SECONDS)

    async def _convert(self, planned: Result, while_held: Callable[[], Awaitable[None]] | None = None) -> Result | None:
        """None if the PV has been re-created, and only `_restore` is left."""
        name = planned.name
        try:
            await self._converter.hold(name)
            if while_held:
                await while_held()
            change = await self._converter.check_unused(name)
            if await self._converter.change_in_place(name, change):
                return Result(planned.volume, Status.CONVERTED, planned.summary)
            await self._converter.retain(name, change)
            await self._converter.recreate(name)
        except (Refusal, ApiError) as error:
            return await self._undo(planned.volume, error)
        return None

    async def _restore(self, planned: Result) -> Result:
        try:
            await self._converter.restore(planned.name)
        except (Refusal, ApiError) as error:
            return self._after_deletion(planned.volume, error)
        return Result(planned.volume, Status.CONVERTED, planned.summary)

    async def _undo(self, volume: Volume, cause: Refusal | ApiError) -> Result:
        try:
            if await self._converter.undo(volume.metadata.name):
                return _failure(volume, Status.FAILED, cause)
        except (Refusal, ApiError) as error:
            return self._after_deletion(volume, error)
        return self._after_deletion(volume, cause)

    def _after_deletion(self, volume: Volume, error: Refusal | ApiError) -> Result:
        """A fault of the cluster that leaves one PV half converted would do so to the next, so the run stops."""
        if isinstance(error, ApiError | NotBound):
            self._stop()
        return _failure(volume, Status.FAILED if isinstance(error, Retained) else Status.UNFINISHED, error)

    @staticmethod
    def _postponed(planned: Result) -> Result:
        return Result(planned.volume, Status.POSTPONED, "The run stopped before it reached the PV.", RUN_AGAIN)
