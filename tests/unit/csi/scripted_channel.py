"""A channel to a driver with one thread, which can stop and freeze. It needs no socket, so it runs on virtual time."""

import asyncio

from provisioner.csi import csi_pb2 as pb
from provisioner.csi.errors import CallFailed, NotReady
from provisioner.devcluster.objects import DRIVER


class ScriptedChannel:
    def __init__(self):
        self.received = []
        self.thawed = asyncio.Event()
        self.thawed.set()
        self.call_seconds = 0
        self.probe_error = ""
        self.probe_hangs = False
        self._stopped = asyncio.Event()
        self._thread = asyncio.Lock()

    def stop(self):
        self._stopped.set()

    def start(self):
        self._stopped.clear()

    async def open(self):
        if self._stopped.is_set():
            raise NotReady("nothing listens there")

    async def wait_until_broken(self):
        await self._stopped.wait()

    async def send(self, method, request, timeout):
        self.received.append(method)
        try:
            return await asyncio.wait_for(self._answer(method), timeout)
        except TimeoutError:
            raise CallFailed(method, "DEADLINE_EXCEEDED", "Deadline Exceeded", answered=False) from None

    async def _answer(self, method):
        await self.thawed.wait()
        if method == "Probe" and self.probe_hangs:
            await asyncio.Future()
        async with self._thread:
            await asyncio.sleep(self.call_seconds if method == "CreateVolume" else 0)
        if method == "Probe" and self.probe_error:
            raise CallFailed(method, self.probe_error, "the back end is slow")
        return pb.GetPluginInfoResponse(name=DRIVER).SerializeToString() if method == "GetPluginInfo" else b""
