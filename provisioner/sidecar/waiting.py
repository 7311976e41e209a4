"""Gauges of what waits for the sidecar: how many objects for each reason, and for how long."""

import time
from enum import StrEnum
from functools import partial
from operator import countOf
from typing import Generic, TypeVar

from prometheus_client import Gauge

R = TypeVar("R", bound=StrEnum)


class WaitingGauges:
    """Registers `csi_provisioner_<plural>_waiting` and its age. Make it once, at the top of a module."""

    def __init__(self, plural: str, description: str) -> None:
        name = f"csi_provisioner_{plural}_waiting"
        self.count = Gauge(name, description, ["reason"])
        self.oldest = Gauge(f"{name}_oldest_age_seconds", f"How long the oldest of those {plural} waits.", ["reason"])


class Waiting(Generic[R]):
    """Each key waits for one reason. The reasons are an enum, so users' text cannot become a label.

    Every reason is served from the start, as 0, so that an alert never meets a missing series.
    """

    def __init__(self, gauges: WaitingGauges, reasons: type[R]) -> None:
        self._reasons: dict[str, R] = {}
        self._since: dict[str, float] = {}
        for reason in reasons:
            gauges.count.labels(reason.value).set_function(partial(self._count, reason))
            gauges.oldest.labels(reason.value).set_function(partial(self._oldest_age, reason))

    def set(self, key: str, reason: R, since: float | None = None) -> None:
        """A key's age counts from its first `set`, or from `since` (seconds since the epoch), whatever its reason."""
        self._reasons[key] = reason
        self._since[key] = self._since.get(key, time.time()) if since is None else since

    def discard(self, key: str) -> None:
        if key in self._reasons:
            del self._reasons[key], self._since[key]

    def reason(self, key: str) -> R | None:
        return self._reasons.get(key)

    def _count(self, reason: R) -> int:
        return countOf(self._reasons.values(), reason)

    def _oldest_age(self, reason: R) -> float:
        now = time.time()
        moments = (self._since[key] for key, each in self._reasons.items() if each is reason)
        return max(0, now - min(moments, default=now))
