"""One costly question to the API server, whose answer serves everyone who needs one as recent as that."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic, NamedTuple, TypeVar

from provisioner.kube.errors import ApiError

T = TypeVar("T")


class _Answer(NamedTuple, Generic[T]):
    asked_at: float
    outcome: T | ApiError


class SharedAnswer(Generic[T]):
    """An answer shows everything that happened before it was asked for. It is of use for `lifetime` seconds from then.

    `pause` is awaited before each question. Callers that arrive meanwhile share that question.
    """

    def __init__(self, lifetime: float, pause: Callable[[], Awaitable[None]]) -> None:
        self._lifetime = lifetime
        self._pause = pause
        self._asking = asyncio.Lock()
        self._latest: _Answer[T] | None = None

    async def after(self, moment: float, ask: Callable[[], Awaitable[T]]) -> T:
        """An answer that was asked for after `moment`, on the loop's clock. An ApiError is shared like any other."""
        loop = asyncio.get_running_loop()
        moment = max(moment, loop.time() - self._lifetime)
        async with self._asking:
            answer = self._latest
            if answer is None or answer.asked_at <= moment:
                await self._pause()
                asked_at = loop.time()
                try:
                    answer = _Answer(asked_at, await ask())
                except ApiError as error:
                    answer = _Answer(asked_at, error)
                self._latest = answer
                loop.call_later(self._lifetime, self._forget, asked_at)
        if isinstance(answer.outcome, ApiError):
            raise answer.outcome.with_traceback(None)
        return answer.outcome

    def _forget(self, asked_at: float) -> None:
        """An answer can be as large as a cache."""
        if self._latest and self._latest.asked_at == asked_at:
            self._latest = None
