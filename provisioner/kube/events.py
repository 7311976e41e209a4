"""Events, sent behind the work that they describe: merged, bounded, and on a budget of their own."""

import asyncio
import logging
import time
from collections import OrderedDict
from dataclasses import dataclass
from functools import lru_cache

from provisioner import metrics
from provisioner.kube.api.resources import EVENTS
from provisioner.kube.api.types import Reference
from provisioner.kube.client import Client, Write
from provisioner.kube.errors import ApiError

log = logging.getLogger(__name__)
MAX_WAITING = 25_000
MAX_REMEMBERED = 4096
MAX_MESSAGE = 1024
REPEAT_SECONDS = 10
GATHER_SECONDS = 0.2  # Events wait this long for company, and so stay out of the way of the claim that they are about.
YIELD_SECONDS = 10  # While work goes on, Normal events leave the API server to it for this long.
_SENDERS = 4  # Each has one write under way, so these set the pace on a slow API server.
_BATCH = 32
_TRIES = 60
_Key = tuple[Reference, str, str, str]


@dataclass(slots=True)
class _Series:
    first: float
    last: float
    count: int = 1
    name: str = ""
    stored: bool = False
    sent: float = 0
    tries: int = 0


_Lane = OrderedDict[_Key, _Series]


@lru_cache(maxsize=4)
def _timestamp(moment: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(moment))


class Recorder:
    """The first Warning about a thing goes before Normal events, and those go before repeats."""

    def __init__(self, client: Client, component: str) -> None:
        self._client, self._component = client, component
        self._lanes: tuple[_Lane, ...] = (OrderedDict(), OrderedDict(), OrderedDict())
        self._recent: _Lane = OrderedDict()
        self._wake, self._idle = asyncio.Event(), asyncio.Event()
        self._idle.set()
        self._sending = 0
        self._last_normal = 0.0
        self._serial = 0
        self._complained = float("-inf")

    def normal(self, about: Reference, reason: str, message: str) -> None:
        self._last_normal = time.time()
        self._record((about, "Normal", reason, message[:MAX_MESSAGE]))

    def warning(self, about: Reference, reason: str, message: str) -> None:
        where = f"{about.namespace}/{about.name}" if about.namespace else about.name
        log.warning("%s: %s %s: %s", reason, about.kind, where, message[: 4 * MAX_MESSAGE])
        self._record((about, "Warning", reason, message[:MAX_MESSAGE]))

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for _ in range(_SENDERS):
                tasks.create_task(self._send_forever())

    async def flush(self) -> None:
        await self._idle.wait()

    def _record(self, key: _Key) -> None:
        now = time.time()
        warnings, normals, repeats = self._lanes
        lane = warnings if key[1] == "Warning" else normals
        if series := lane.get(key) or self._recent.get(key) or repeats.get(key):
            series.count, series.last = series.count + 1, now
            if key in lane or now - series.sent < REPEAT_SECONDS:
                return
            lane = repeats
        lane[key] = series or _Series(now, now)
        if len(warnings) + len(normals) + len(repeats) > MAX_WAITING:
            (repeats or normals or warnings).popitem(last=False)
            metrics.EVENTS_DROPPED.inc()
        self._idle.clear()
        self._wake.set()

    async def _send_forever(self) -> None:
        while True:
            if not any(self._lanes):
                if not self._sending:
                    self._idle.set()
                self._wake.clear()
                await self._wake.wait()
            if sum(map(len, self._lanes)) < _BATCH:
                await asyncio.sleep(GATHER_SECONDS)
            while self._can_yield():
                await asyncio.sleep(GATHER_SECONDS / 4)
            if any(self._lanes):
                self._sending += 1
                try:
                    await self._send_batch()
                finally:
                    self._sending -= 1

    def _can_yield(self) -> bool:
        """A claim's two Normal events cost the API server more than its PV, so they follow a burst."""
        warnings, normals, _ = self._lanes
        if warnings or not normals or len(normals) > MAX_WAITING // 4:
            return False
        now = time.time()
        return (
            0 <= now - self._last_normal < GATHER_SECONDS and now - next(iter(normals.values())).first < YIELD_SECONDS
        )

    async def _send_batch(self) -> None:
        batch: list[tuple[_Lane, _Key, _Series]] = []

        def take(count: int) -> list[Write]:
            now = time.time()
            for lane in self._lanes:
                while lane and len(batch) < count:
                    key, series = lane.popitem(last=False)
                    batch.append((lane, key, series))
                    series.sent = now
                    self._recent[key] = series
                    self._recent.move_to_end(key)
            while len(self._recent) > MAX_REMEMBERED:
                self._recent.popitem(last=False)
            return [self._write(key, series) for _, key, series in batch]

        errors = await self._client.write_some(EVENTS, take, _BATCH)
        troubled = False
        for (lane, key, series), error in zip(batch, errors, strict=True):
            # A conflict means that an earlier try, whose answer was lost, did store it.
            if error is None or (error.status == 409 and not series.stored):
                series.stored, series.tries = True, 0
            elif error.status == 404 and series.stored:  # Events expire after an hour.
                series.stored, lane[key] = False, series
            else:
                troubled |= self._failed(lane, key, series, error)
        if troubled:
            await asyncio.sleep(1)

    def _failed(self, lane: _Lane, key: _Key, series: _Series, error: ApiError) -> bool:
        """Returns whether it is tried again."""
        if time.monotonic() - self._complained > 60:
            self._complained = time.monotonic()
            log.warning("%s", error)
        series.tries += 1
        if error.transient and series.tries < _TRIES:
            lane[key] = series
            return True
        metrics.EVENTS_DROPPED.inc()
        return False

    def _write(self, key: _Key, series: _Series) -> Write:
        about, kind, reason, message = key
        namespace = about.namespace or "default"
        tally = {"count": series.count, "lastTimestamp": _timestamp(int(series.last))}
        if series.stored:
            return Write(tally, namespace, series.name)
        if not series.name:
            self._serial = max(self._serial + 1, time.time_ns())
            series.name = f"{about.name[:230].rstrip('.-')}.{self._serial:x}"
        event = {
            "metadata": {"name": series.name},
            "involvedObject": about,
            "type": kind,
            "reason": reason,
            "message": message,
            "source": {"component": self._component},
            "reportingComponent": self._component,
            "firstTimestamp": _timestamp(int(series.first)),
            **tally,
        }
        return Write(event, namespace)
