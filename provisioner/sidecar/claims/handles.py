"""Asks the API server, not a cache, which PV refers to a disk. For the rare moment before one is cleaned up."""

import asyncio

from msgspec import Struct

from provisioner.kube.api.resources import VOLUMES
from provisioner.kube.api.types import Volume
from provisioner.kube.client import Client
from provisioner.volumes.disks import handle_if_readable


class _Question(Struct, eq=False):
    handle: str
    answered: bool = False
    volume: str | None = None


class LiveHandles:
    """One list of all PVs answers everyone who asked before it began."""

    def __init__(self, client: Client, driver: str) -> None:
        self._client = client
        self._driver = driver
        self._listing = asyncio.Lock()
        self._open: list[_Question] = []

    async def user_of(self, handle: str) -> str | None:
        """The name of a PV with this handle."""
        question = _Question(handle)
        self._open.append(question)
        async with self._listing:
            if not question.answered:
                questions = list({*self._open, question})
                self._open = []
                await self._answer(questions)
        return question.volume

    async def _answer(self, questions: list[_Question]) -> None:
        wanted = {question.handle for question in questions}
        users = {}
        async for volumes, _ in self._client.pages(VOLUMES, Volume):
            for volume in volumes:
                handle = handle_if_readable(volume, self._driver)
                if handle in wanted:
                    users[handle] = volume.metadata.name
        for question in questions:
            question.volume = users.get(question.handle)
            question.answered = True
