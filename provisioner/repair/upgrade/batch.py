"""Converts many PVs: a few at a time, and with `--wait` each one as its pods restart.

No conversion is ever cancelled. A run that is told to stop starts no more, and finishes those in hand.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence

from provisioner.errors import Refusal
from provisioner.kube.api.types import Volume
from provisioner.kube.errors import ApiError
from provisioner.repair.replace.manifests import slim
from provisioner.repair.replace.records import Record
from provisioner.repair.replace.replacer import NotBound, Replacer
from provisioner.repair.replace.waiting import to_the_end
from provisioner.repair.upgrade.converter import Converter, InUse, Retained
from provisioner.repair.upgrade.results import Result, Status
from provisioner.repair.upgrade.usage import Usage, Use
from provisioner.repair.upgrade.vendor_keys import Ineligible

_AT_ONCE = 8  # Also the most PVs that a killed run leaves missing.


def failure(volume: Volume, status: Status, error: Refusal | ApiError) -> Result:
    if isinstance(error, ApiError):
        return Result.failed(volume, status, error, "Mend that, and run this again.")
    if isinstance(error, InUse):
        return Result(volume, Status.IN_USE, error.cause, error.remedy, error.detail)
    return Result.refused(volume, Status.SKIPPED if isinstance(error, Ineligible) else status, error)


class Batch:
    """`done` is told each PV's result. `usage` is needed only to wait for PVs, and must then be kept current."""

    def __init__(
        self, replacer: Replacer, converter: Converter, usage: Usage | None, done: Callable[[Result], None]
    ) -> None:
        self._replacer = replacer
        self._converter = converter
        self._usage = usage
        self._done = done
        self._slots = asyncio.Semaphore(_AT_ONCE)
        self._wake_ups: list[asyncio.Event] = []
        self.stopped = False

    async def resume(self, records: Sequence[Record]) -> None:
        """Finishes what an earlier run has left."""
        await self._run_all(map(self._resume, records))

    async def convert(self, planned: Sequence[Result]) -> None:
        await self._run_all(map(self._convert, planned))

    async def _run_all(self, jobs: Iterable[Awaitable[Result]]) -> None:
        async def report(job: Awaitable[Result]) -> None:
            self._done(await job)

        async def all_of_them() -> None:
            await asyncio.gather(*map(report, jobs))

        await to_the_end(all_of_them(), self._stop)

    def _stop(self) -> None:
        self.stopped = True
        for wake_up in self._wake_ups:
            wake_up.set()

    async def _resume(self, record: Record) -> Result:
        resumed = Result(slim(record.members[0].original), Status.RESUMED, "An earlier run had left the PV half done.")
        async with self._slots:
            return await self._carry_out(record, resumed, is_stored=True)

    async def _convert(self, planned: Result) -> Result:
        if self._usage:
            await self._wait_for_restart(self._usage, planned.volume)
        converted = Result(planned.volume, Status.CONVERTED, planned.summary)
        async with self._slots:
            if self.stopped:
                return Result.not_reached(planned.volume)
            try:
                if not self._usage:
                    await self._converter.check_unused(planned.volume)
                record = await self._converter.prepare(planned.name)
            except (Refusal, ApiError) as error:
                return failure(planned.volume, Status.FAILED, error)
            return await self._carry_out(record, converted, is_stored=False) if record else converted

    async def _wait_for_restart(self, usage: Usage, volume: Volume) -> None:
        """A StatefulSet replaces a pod at once, so its PV is never free. It is enough that its pods are ending."""
        wake_up = asyncio.Event()
        self._wake_ups.append(wake_up)
        usage.notify(volume, wake_up)
        pods_at_first = {user.uid for user in usage.users_of(volume) if user.use is not Use.ENDING}
        while not self.stopped and any(
            user.uid in pods_at_first and user.use is not Use.ENDING for user in usage.users_of(volume)
        ):
            await wake_up.wait()
            wake_up.clear()

    async def _carry_out(self, record: Record, success: Result, *, is_stored: bool) -> Result:
        """A fault of the cluster that hits one PV in mid-conversion would hit the next, so the run stops."""
        try:
            if not is_stored:
                await self._replacer.begin(record)
            refusal = await self._converter.carry_out(record)
        except Retained as error:
            return failure(success.volume, Status.FAILED, error)
        except (Refusal, ApiError) as error:
            if isinstance(error, ApiError | NotBound):
                self._stop()
            return failure(success.volume, Status.UNFINISHED, error)
        if refusal:
            self._stop()
            return failure(success.volume, Status.FAILED, refusal)
        return success
