"""In the place of the client's HTTP transport. It needs no socket, so it runs on virtual time."""

from contextlib import asynccontextmanager
from types import SimpleNamespace

from tests.unit.kube.virtual_time import now


class ScriptedTransport:
    """Each request gets the next of `replies`, or the last. One that is an exception is raised."""

    def __init__(self, *replies):
        self.requests = []
        self.tokens = []
        self.times = []
        self.closed = False
        self._replies = list(replies)

    async def exchange(self, request, authorization):
        self.requests.append(request)
        self.tokens.append(authorization)
        self.times.append(now())
        reply = self._replies.pop(0) if len(self._replies) > 1 else self._replies[0]
        if isinstance(reply, Exception):
            raise reply
        return reply

    @asynccontextmanager
    async def stream(self, request, authorization):
        """Only for a watch that is refused."""
        reply = await self.exchange(request, authorization)

        async def read():
            return reply.body

        yield SimpleNamespace(status=reply.status, read=read)

    async def close(self):
        self.closed = True
