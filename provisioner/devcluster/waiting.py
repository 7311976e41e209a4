"""Polling."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


class TimedOut(AssertionError):
    """What was waited for did not happen."""


def eventually(check: Callable[[], T | None], timeout: float = 30, what: str = "the condition") -> T:
    """Call `check` until it returns something true, and return that. An AssertionError counts as "not yet"."""
    deadline = time.monotonic() + timeout
    pause = 0.01
    while True:
        try:
            if result := check():
                return result
            last = f"it last gave {result!r}"
        except AssertionError as error:
            last = str(error)
        if time.monotonic() > deadline:
            raise TimedOut(f"Waited {timeout:g} s for {what}; {last}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.1)
