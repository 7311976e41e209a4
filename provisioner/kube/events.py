"""Events, sent behind the work that they describe: merged, bounded, and with a rate limit of their own.

A series is one Event object. Recording the same message again raises its count, which is written later, at growing
intervals. An object has at most MAX_MESSAGES series for each reason, and further messages take turns in the last one.
So an error with a request id in it costs no more than one that stays the same.

First Warnings are sent before Normal events, and those before repeats.
"""

import asyncio
import logging
import time
from collections import OrderedDict, deque

from msgspec import Raw, Struct

from provisioner import metrics
from provisioner.kube.api.resources import EVENTS
from provisioner.kube.api.types import Reference
from provisioner.kube.client import Client
from provisioner.kube.errors import ApiError, Conflict, NotFound

log = logging.getLogger(__name__)
MAX_WAITING = 25_000
MAX_MESSAGE = 1024
MAX_MESSAGES = 5
_REMEMBERED_WITH_WARNINGS = 25_000
_REMEMBERED_OTHERS = 1024
_WRITES_AT_ONCE = 8
_TRIES = 60
_COMPLAINT_SECONDS = 60
_COMBINED = "(combined from similar events): "


class EventTiming(Struct, frozen=True):
    """In seconds. Normal events cost the API server about as much as the work itself, so they follow a burst."""

    quiet: float = 0.2  # Normal events wait until none has been recorded for this long,
    longest_wait: float = 10  # or until they are this old.
    repeats: tuple[float, ...] = (10, 60, 300)  # Between the writes of one series. The last holds from then on.
    retry: float = 1


class _Series(Struct, eq=False):
    about: Reference
    type: str
    reason: str
    message: str
    first_seen: float
    last_seen: float
    count: int = 1
    name: str = ""
    stored: bool = False
    writes: int = 0
    failures: int = 0
    unsent: bool = True  # It waits for a write, or is being written.
    due: float = 0  # On the loop's clock: no repeat is written before this, and no Normal event waits beyond it.


def _timestamp(moment: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(moment))


class Recorder:
    def __init__(self, client: Client, component: str, timing: EventTiming | None = None) -> None:
        self._client = client
        self._component = component
        self._timing = timing or EventTiming()
        self._clock = asyncio.get_running_loop().time
        self._with_warnings: OrderedDict[Reference, list[_Series]] = OrderedDict()
        self._others: OrderedDict[Reference, list[_Series]] = OrderedDict()
        self._warnings: deque[_Series] = deque()
        self._normals: deque[_Series] = deque()
        self._repeats: deque[_Series] = deque()
        self._delayed: dict[_Series, asyncio.TimerHandle] = {}
        self._writing = 0
        self._wake = asyncio.Event()
        self._idle = asyncio.Event()
        self._idle.set()
        self._quiet_at = 0.0
        self._serial = 0
        self._complained_at = float("-inf")

    def normal(self, about: Reference, reason: str, message: str) -> None:
        self._quiet_at = self._clock() + self._timing.quiet
        self._record(about, "Normal", reason, message[:MAX_MESSAGE])

    def warning(self, about: Reference, reason: str, message: str) -> None:
        where = f"{about.namespace}/{about.name}" if about.namespace else about.name
        log.warning("%s: %s %s: %s", reason, about.kind, where, message[: 4 * MAX_MESSAGE])
        self._record(about, "Warning", reason, message[:MAX_MESSAGE])

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                self._wake.clear()
                while self._writing < _WRITES_AT_ONCE and (series := self._next()):
                    self._writing += 1
                    tasks.create_task(self._send_while_due(series))
                if not self._writing and not self._waiting():
                    self._idle.set()
                if self._normals and self._writing < _WRITES_AT_ONCE:
                    await asyncio.sleep(min(self._timing.quiet, self._normals_due() - self._clock()))
                else:
                    await self._wake.wait()

    async def flush(self) -> None:
        """Returns when everything that was recorded is written, counts included."""
        while self._delayed or not self._idle.is_set():
            for series in list(self._delayed):
                self._end_delay(series)
            await self._idle.wait()

    def _record(self, about: Reference, kind: str, reason: str, message: str) -> None:
        now = time.time()
        history = self._history(about, kind)
        similar = [series for series in history if series.type == kind and series.reason == reason]
        series = next((series for series in similar if series.message == message), None)
        if series is None and len(similar) < MAX_MESSAGES:
            series = _Series(about, kind, reason, message, now, now, due=self._clock() + self._timing.longest_wait)
            history.append(series)
            self._enqueue(series)
            return
        if series is None:
            series = similar[-1]
            series.message = _COMBINED + message
        series.count += 1
        series.last_seen = now
        if not series.unsent:
            self._delay(series)

    def _history(self, about: Reference, kind: str) -> list[_Series]:
        """Objects that have had a Warning are likely to have more events, so far more of them are remembered."""
        if kind == "Warning" or about in self._with_warnings:
            histories, most = self._with_warnings, _REMEMBERED_WITH_WARNINGS
        else:
            histories, most = self._others, _REMEMBERED_OTHERS
        history = histories.pop(about, None) or self._others.pop(about, [])
        histories[about] = history
        if len(histories) > most:
            histories.popitem(last=False)
        return history

    def _delay(self, series: _Series) -> None:
        series.unsent = True
        self._delayed[series] = asyncio.get_running_loop().call_at(series.due, self._end_delay, series)

    def _end_delay(self, series: _Series) -> None:
        self._delayed.pop(series).cancel()
        self._enqueue(series)

    def _enqueue(self, series: _Series) -> None:
        if series.writes:
            self._repeats.append(series)
        elif series.type == "Warning":
            self._warnings.append(series)
        else:
            self._normals.append(series)
        if self._waiting() > MAX_WAITING:
            self._drop((self._repeats or self._normals or self._warnings).popleft())
        self._idle.clear()
        self._wake.set()

    def _drop(self, series: _Series) -> None:
        series.unsent = False
        series.failures = 0
        series.due = self._clock() + self._timing.repeats[0]
        metrics.EVENTS_DROPPED.inc()

    def _waiting(self) -> int:
        return len(self._warnings) + len(self._normals) + len(self._repeats)

    def _normals_due(self) -> float:
        if len(self._normals) > MAX_WAITING // 4:
            return 0
        return min(self._quiet_at, self._normals[0].due)

    def _next(self) -> _Series | None:
        if self._warnings:
            return self._warnings.popleft()
        if self._normals and self._normals_due() <= self._clock():
            return self._normals.popleft()
        return self._repeats.popleft() if self._repeats else None

    async def _send_while_due(self, series: _Series | None) -> None:
        try:
            while series:
                await self._send(series)
                series = self._next()
        finally:
            self._writing -= 1
            self._wake.set()

    async def _send(self, series: _Series) -> None:
        try:
            count = await self._write(series)
        except ApiError as error:
            await self._failed(series, error)
        else:
            intervals = self._timing.repeats
            series.due = self._clock() + intervals[min(series.writes, len(intervals) - 1)]
            series.writes += 1
            series.failures = 0
            series.unsent = False
            if series.count > count:
                self._delay(series)

    async def _failed(self, series: _Series, error: ApiError) -> None:
        if self._clock() - self._complained_at > _COMPLAINT_SECONDS:
            self._complained_at = self._clock()
            log.warning("%s", error)
        series.failures += 1
        if error.transient and series.failures < _TRIES:
            await asyncio.sleep(self._timing.retry)
            self._enqueue(series)
        else:
            self._drop(series)

    async def _write(self, series: _Series) -> int:
        """Returns the count that is known to be stored."""
        about = series.about
        namespace = about.namespace or "default"
        count = series.count
        changing = {"count": count, "lastTimestamp": _timestamp(series.last_seen), "message": series.message}
        if series.stored:
            try:
                await self._client.patch(EVENTS, series.name, changing, namespace)
                return count
            except NotFound:  # Events expire after an hour.
                series.stored = False
        if not series.name:
            self._serial = max(self._serial + 1, time.time_ns())
            series.name = f"{about.name[:230].rstrip('.-')}.{self._serial:x}"
        event = {
            "metadata": {"name": series.name},
            "involvedObject": about,
            "type": series.type,
            "reason": series.reason,
            "source": {"component": self._component},
            "reportingComponent": self._component,
            "firstTimestamp": _timestamp(series.first_seen),
            **changing,
        }
        try:
            await self._client.create(EVENTS, Raw, event, namespace)
        except Conflict:  # An earlier try did store it, and its answer was lost.
            count = 1
        series.stored = True
        return count
