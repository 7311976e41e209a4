"""The time before a commit, in which a timeout, a signal or a deleted claim ends the work so that it is undone."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from provisioner.errors import Refusal
from provisioner.repair.replace.records import Record
from provisioner.repair.replace.replacer import Replacer

T = TypeVar("T")


class Attempt:
    """It ends only between two steps, so no write is ever cut short. `tell` shows people what is going on."""

    def __init__(
        self, replacer: Replacer, record: Record, seconds: float, stopped: asyncio.Event, tell: Callable[[str], None]
    ) -> None:
        self._replacer = replacer
        self._record = record
        self._deadline = time.monotonic() + seconds
        self._stopped = stopped
        self._tell = tell
        self._activity = ""
        self._obstacle = ""

    async def until(self, activity: str, look: Callable[[], Awaitable[T | None]]) -> T:
        """The first true value of `look`. `activity` follows the word `while`. Raises Refusal."""

        async def checked() -> T | None:
            await self.check()
            return await look()

        if activity != self._activity:
            self._activity, self._obstacle = activity, ""
            self._tell(activity)
        found = await self._replacer.patience.until(checked, self._deadline - time.monotonic())
        if found is None:
            cause = f"The time ran out while {activity}. {self._obstacle}".strip()
            raise Refusal(cause, "Mend that or give a longer --timeout, and run this again.")
        return found

    def note_obstacle(self, sentence: str) -> None:
        """Why the present wait goes on."""
        if sentence != self._obstacle:
            self._obstacle = sentence
            self._tell(f"{self._activity}: {sentence}")

    async def check(self) -> None:
        if self._stopped.is_set():
            raise Refusal("The command was told to stop.", "Run it again.")
        for member in self._record.members:
            if not await self._replacer.live_claim(member.claim):
                raise Refusal(f"Claim {member.claim.name} has been deleted.", "")
