"""The time, as something that can be handed over."""

from collections.abc import Callable
from typing import NamedTuple


class Clock(NamedTuple):
    """Sleeps and timeouts go by the event loop, so `monotonic` must run at the loop's rate."""

    monotonic: Callable[[], float]
    unix: Callable[[], float]
