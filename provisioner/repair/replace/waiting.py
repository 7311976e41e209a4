"""Repeating a step, waiting for the cluster, and ending in good order."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, NamedTuple, TypeVar

from tenacity import AsyncRetrying, retry_if_exception, stop_after_delay, wait_exponential

from provisioner.kube.errors import ApiError, NotFound

T = TypeVar("T")


class Patience(NamedTuple):
    """In seconds."""

    api_server: float = 60  # For one step, while the API server fails in a way that can pass.
    binding: float = 120  # For the PV controller to bind a new PV and its claim.

    async def persist(self, step: Callable[..., Awaitable[T]], *arguments: Any) -> T:
        """Repeats a step that first reads what it changes, and so is right also after an answer was lost."""
        retrying = AsyncRetrying(
            retry=retry_if_exception(_can_pass),
            wait=wait_exponential(multiplier=0.02, max=2),
            stop=stop_after_delay(self.api_server),
            reraise=True,
        )
        return await retrying(step, *arguments)

    async def until(self, look: Callable[[], Awaitable[T | None]], seconds: float) -> T | None:
        """The first true value of `look`, or None once the time is up. It looks less often the longer it waits."""
        began = time.monotonic()
        while not (found := await self.persist(look)):
            waited = time.monotonic() - began
            if waited >= seconds:
                return None
            await asyncio.sleep(min(0.03 + waited / 15, 3, seconds - waited))
        return found


def _can_pass(error: BaseException) -> bool:
    """After NotFound for an object that it was changing, the repeated step reads that the object is gone."""
    if isinstance(error, NotFound):
        return error.verb in ("update", "patch")
    return isinstance(error, ApiError) and error.transient


async def to_the_end(work: Coroutine[Any, Any, T], stop: Callable[[], None]) -> T:
    """Ctrl-C or SIGTERM does not cut the work short. It calls `stop`, and takes effect once the work has ended."""
    task = asyncio.create_task(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        stop()
        await task
        raise
