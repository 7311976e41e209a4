"""Polling."""

import operator
from collections.abc import Callable
from typing import NoReturn, TypeVar, cast

from tenacity import (
    RetryCallState,
    Retrying,
    retry_if_exception_type,
    retry_if_result,
    stop_after_delay,
    wait_exponential,
)

T = TypeVar("T")


class TimedOut(AssertionError):
    """What was waited for did not happen."""


def eventually(check: Callable[[], T | None], timeout: float = 30, what: str = "the condition") -> T:
    """Call `check` until it returns something true, and return that. An AssertionError counts as "not yet"."""

    def give_up(state: RetryCallState) -> NoReturn:
        assert state.outcome
        last = state.outcome.exception() or f"it last gave {state.outcome.result()!r}"
        raise TimedOut(f"Waited {timeout:g} s for {what}; {last}")

    polling = Retrying(
        retry=retry_if_result(operator.not_) | retry_if_exception_type(AssertionError),
        wait=wait_exponential(multiplier=0.01, exp_base=1.5, max=0.1),
        stop=stop_after_delay(timeout),
        retry_error_callback=give_up,
    )
    return cast(T, polling(check))
