"""Running a command until it is told to stop."""

import asyncio
import signal
from collections.abc import Coroutine
from typing import Any

from provisioner.errors import UsageError
from provisioner.kube.errors import ApiError


def run(main: Coroutine[Any, Any, int | None], *, stopped: int = 0) -> int:
    """SIGTERM cancels `main`, with the status `stopped`. An API error that nothing handled is the user's to mend."""

    async def supervised() -> int:
        task = asyncio.create_task(main)
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        return await task or 0

    try:
        return asyncio.run(supervised())
    except asyncio.CancelledError:
        return stopped
    except (ApiError, ExceptionGroup) as failure:
        cause: BaseException = failure
        while isinstance(cause, ExceptionGroup):
            cause = cause.exceptions[0]
        if isinstance(cause, ApiError | UsageError):
            raise UsageError(str(cause)) from None
        if isinstance(cause, BrokenPipeError):
            raise cause from None
        raise
