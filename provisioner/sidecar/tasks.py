"""Running the parts of the sidecar side by side."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import Any

from provisioner.errors import UsageError
from provisioner.kube.election import LeadershipLost


class Stop(Exception):
    """Ends all the tasks of `tasks_until_stop`, and is no error."""


@asynccontextmanager
async def tasks_until_stop() -> AsyncIterator[asyncio.TaskGroup]:
    """A task group that ends quietly on Stop and on the loss of the Lease, and raises a UsageError unwrapped."""
    try:
        async with asyncio.TaskGroup() as tasks:
            yield tasks
    except* (Stop, LeadershipLost):
        pass
    except* UsageError as errors:
        raise errors.exceptions[0] from None


async def stop_after(step: Callable[[], Awaitable[object]]) -> None:
    await step()
    raise Stop


async def until_first_ends(*parts: Coroutine[Any, Any, object]) -> None:
    """Cancels the others when one part ends, and waits for them. Raises what that part raised."""
    tasks = [asyncio.create_task(part) for part in parts]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()
