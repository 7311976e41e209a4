"""Events, sent behind the work that they describe: merged, bounded, and with a rate limit of their own.

A series is one Event object. Recording the same message again raises its count, which is written later, at growing
intervals. An object has at most MAX_MESSAGES series for each reason, and further messages take turns in the last one.
So an error with a request id in it costs no more than one that stays the same.

First Warnings are sent before Normal events, and those before repeats.

Memory is bounded in two parts. A series holds its text only until it is written, and all such texts together stay
within MAX_WAITING_BYTES. What is remembered afterwards has a fixed size, for at most MAX_SERIES series. Together that
is about 15 MiB.
"""

import asyncio
import logging
import sys
import time
from collections import OrderedDict, deque
from functools import lru_cache

from msgspec import Raw, Struct

from provisioner import metrics
from provisioner.kube.api.resources import EVENTS
from provisioner.kube.api.types import Reference
from provisioner.kube.client import Client
from provisioner.kube.errors import ApiError, Conflict, NotFound

log = logging.getLogger(__name__)
MAX_MESSAGE = 1024
MAX_MESSAGES = 5
MAX_WAITING_BYTES = 4 << 20
MAX_SERIES = 35_000  # A Warning for each of 25,000 failing claims, and those from before it was crowded.
_CROWDED_SERIES = 10_000  # With more, an object's messages of one reason all take turns in one series.
_MAX_OBJECTS_WITH_NORMAL_EVENTS = 1024  # Those are seldom repeated.
_BYTES_BESIDE_A_TEXT = 400  # For the series that waits, and its timer.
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


class _Unsent(Struct, frozen=True, gc=False):
    """What a series holds only while it waits for a write, or is being written."""

    about: Reference
    message: str
    last_seen: str


class _Series(Struct, eq=False, gc=False):
    type: str
    reason: str
    message_hash: int | None  # None once several messages take turns in it.
    first_seen: str
    due: float  # On the loop's clock: no repeat is written before this, and no Normal event waits beyond it.
    unsent: _Unsent | None = None
    count: int = 1
    serial: int = 0  # Makes the Event's name unique.
    stored: bool = False
    writes: int = 0
    failures: int = 0


_Histories = dict[str | Reference, tuple[_Series, ...]]  # By the object's UID, if its reference has one.


def _waiting_bytes(unsent: _Unsent | None) -> int:
    return 0 if unsent is None else sys.getsizeof(unsent.message) + _BYTES_BESIDE_A_TEXT


@lru_cache(maxsize=1)
def _timestamp(second: int) -> str:
    """All series of one second share the text."""
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(second))


class Recorder:
    def __init__(self, client: Client, component: str, timing: EventTiming | None = None) -> None:
        self._client = client
        self._component = component
        self._timing = timing or EventTiming()
        self._clock = asyncio.get_running_loop().time
        self._warning_histories: _Histories = {}
        self._normal_histories: _Histories = {}
        self._warnings: deque[_Series] = deque()
        self._normals: deque[_Series] = deque()
        self._repeats: deque[_Series] = deque()
        self._delayed: OrderedDict[_Series, asyncio.TimerHandle] = OrderedDict()
        self._series_remembered = 0
        self._bytes_waiting = 0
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
                if not self._writing and not (self._warnings or self._normals or self._repeats):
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
        now = _timestamp(int(time.time()))
        histories = self._warning_histories if kind == "Warning" else self._normal_histories
        key = about.uid or about
        history = histories.get(key, ())
        similar = [series for series in history if series.reason == reason]
        series = next((series for series in similar if series.message_hash == hash(message)), None)
        most_messages = MAX_MESSAGES if self._series_remembered < _CROWDED_SERIES else 1
        if series is None and len(similar) < most_messages:
            series = _Series(kind, reason, hash(message), now, self._clock() + self._timing.longest_wait)
            histories[key] = (*history, series)
            self._series_remembered += 1
            self._enqueue(series)
        else:
            if series is None:
                series = similar[-1]
                series.message_hash = None
                message = _COMBINED + message
            series.count += 1
            if series.unsent is None:
                self._enqueue_when_due(series)
        self._set_unsent(series, _Unsent(about, message, now))
        self._keep_within_bounds()

    def _set_unsent(self, series: _Series, unsent: _Unsent | None) -> None:
        self._bytes_waiting += _waiting_bytes(unsent) - _waiting_bytes(series.unsent)
        series.unsent = unsent

    def _keep_within_bounds(self) -> None:
        if len(self._normal_histories) > _MAX_OBJECTS_WITH_NORMAL_EVENTS:
            self._forget_oldest(self._normal_histories)
        while self._series_remembered > MAX_SERIES:
            self._forget_oldest(self._warning_histories or self._normal_histories)
        while self._bytes_waiting > MAX_WAITING_BYTES and (series := self._take_least_urgent()):
            self._drop(series)

    def _forget_oldest(self, histories: _Histories) -> None:
        history = histories.pop(next(iter(histories)))
        self._series_remembered -= len(history)

    def _take_least_urgent(self) -> _Series | None:
        """A repeat that is dropped costs little: the next one brings the count up to date."""
        if self._delayed:
            series, timer = self._delayed.popitem(last=False)
            timer.cancel()
            return series
        queue = self._repeats or self._normals or self._warnings
        return queue.popleft() if queue else None

    def _enqueue_when_due(self, series: _Series) -> None:
        if series.due <= self._clock():
            self._enqueue(series)
        else:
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
        self._idle.clear()
        self._wake.set()

    def _drop(self, series: _Series) -> None:
        self._set_unsent(series, None)
        series.failures = 0
        series.due = max(series.due, self._clock() + self._timing.repeats[0])
        metrics.EVENTS_DROPPED.inc()

    def _normals_due(self) -> float:
        if self._bytes_waiting > MAX_WAITING_BYTES // 2:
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
            if series.count > count:
                self._enqueue_when_due(series)
            else:
                self._set_unsent(series, None)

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
        assert series.unsent is not None
        about = series.unsent.about
        namespace = about.namespace or "default"
        count = series.count
        changing = {"count": count, "lastTimestamp": series.unsent.last_seen, "message": series.unsent.message}
        if not series.serial:
            series.serial = self._serial = max(self._serial + 1, time.time_ns())
        name = f"{about.name[:230].rstrip('.-')}.{series.serial:x}"
        if series.stored:
            try:
                await self._client.patch(EVENTS, name, changing, namespace)
                return count
            except NotFound:  # Events expire after an hour.
                series.stored = False
        event = {
            "metadata": {"name": name},
            "involvedObject": about,
            "type": series.type,
            "reason": series.reason,
            "source": {"component": self._component},
            "reportingComponent": self._component,
            "firstTimestamp": series.first_seen,
            **changing,
        }
        try:
            await self._client.create(EVENTS, Raw, event, namespace)
        except Conflict:  # An earlier try did store it, and its answer was lost.
            count = 1
        series.stored = True
        return count
