"""Events, sent behind the work that they describe: merged, bounded, and on a budget of their own."""

import asyncio
import logging
import time
from collections import OrderedDict
from dataclasses import dataclass

from msgspec import Raw

from provisioner import metrics
from provisioner.kube.client import ApiError, Client
from provisioner.kube.resources import EVENTS
from provisioner.kube.types import Reference

log = logging.getLogger(__name__)
MAX_WAITING = 25_000
MAX_REMEMBERED = 4096
MAX_MESSAGE = 1024
REPEAT_SECONDS = 10
_SENDERS = 2
_Key = tuple[Reference, str, str, str]


@dataclass(slots=True)
class _Series:
    first: float
    last: float
    count: int = 1
    name: str = ""
    sent: float = 0
    tries: int = 0


def _timestamp(moment: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(moment))


class Recorder:
    """The first Warning about a thing goes before Normal events, and those go before repeats."""

    def __init__(self, client: Client, component: str) -> None:
        self._client, self._component = client, component
        self._lanes: tuple[OrderedDict[_Key, _Series], ...] = (OrderedDict(), OrderedDict(), OrderedDict())
        self._recent: OrderedDict[_Key, _Series] = OrderedDict()
        self._wake, self._idle = asyncio.Event(), asyncio.Event()
        self._idle.set()
        self._sending = 0
        self._serial = 0
        self._complained = float("-inf")

    def normal(self, about: Reference, reason: str, message: str) -> None:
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
            lane = next(filter(None, self._lanes), None)
            if lane is None:
                if not self._sending:
                    self._idle.set()
                self._wake.clear()
                await self._wake.wait()
                continue
            key, series = lane.popitem(last=False)
            series.sent = time.time()
            self._recent[key] = series
            self._recent.move_to_end(key)
            if len(self._recent) > MAX_REMEMBERED:
                self._recent.popitem(last=False)
            self._sending += 1
            try:
                await self._send(key, series)
            except ApiError as error:
                await self._failed(lane, key, series, error)
            finally:
                self._sending -= 1

    async def _failed(self, lane: OrderedDict[_Key, _Series], key: _Key, series: _Series, error: ApiError) -> None:
        if time.monotonic() - self._complained > 60:
            self._complained = time.monotonic()
            log.warning("%s", error)
        series.tries += 1
        if error.passing and series.tries < 10:
            lane[key] = series
            await asyncio.sleep(1)
        else:
            metrics.EVENTS_DROPPED.inc()

    async def _send(self, key: _Key, series: _Series) -> None:
        about, kind, reason, message = key
        namespace = about.namespace or "default"
        tally = {"count": series.count, "lastTimestamp": _timestamp(series.last)}
        if series.name:
            try:
                return await self._client.patch(EVENTS, series.name, tally, namespace)
            except ApiError as error:
                if error.status != 404:  # Events expire after an hour.
                    raise
        self._serial = max(self._serial + 1, time.time_ns())
        name = f"{about.name[:230].rstrip('.-')}.{self._serial:x}"
        event = {
            "metadata": {"name": name},
            "involvedObject": about,
            "type": kind,
            "reason": reason,
            "message": message,
            "source": {"component": self._component},
            "reportingComponent": self._component,
            "firstTimestamp": _timestamp(series.first),
            **tally,
        }
        await self._client.create(EVENTS, Raw, event, namespace)
        series.name = name
        return None
