"""The way from one sidecar to the API server, which delays, refuses and loses requests."""

import asyncio

import msgspec

from provisioner.kube.transport import Reply
from tests.simulation.controllers import VOLUMES
from tests.simulation.faults import trace
from tests.simulation.leases import is_page
from tests.simulation.pausing import later_elsewhere
from tests.simulation.rest import StoreTransport, address_of, answer

_REQUEST_TIMEOUT = 15


class Network(StoreTransport):
    def __init__(self, process, world):
        super().__init__(world.store)
        self._process = process
        self._world = world

    async def exchange(self, request, authorization):
        world = self._world
        self._process.check_alive()
        if request.target == "/version":
            return Reply(503 if self._process.cut_off else 200, b"{}")
        is_write = request.method != "GET"
        address = address_of(request.target)
        if address.plural == "events" and is_write:  # They are many, and so are spared the faults.
            world.events.append(request.body.decode())
            return answer(self.store, request)
        if address.plural in world.forbidden:
            return Reply(403, b'{"message": "the user cannot use this resource"}')
        if address.plural in world.unlistable and not is_write and not address.name:
            return Reply(500, b'{"message": "an object cannot be decrypted"}')
        if is_write and address.plural != "leases":
            self._process.about_to_act()
        if happening := (world.before_write if is_write else world.before_read).pop(address.plural, None):
            happening()
        if request.method == "POST" and address.plural == VOLUMES:
            world.judge.volume_sent(msgspec.json.decode(request.body)["metadata"]["name"])
        if is_write:
            self._process.maybe_crash()
        if self._process.cut_off or world.happens(world.odds.request_refused):
            await asyncio.sleep(0.01)
            return Reply(503, b'{"message": "the server is away"}')
        reply = await self._deliver(request)
        if is_write:
            self._process.maybe_crash()
        if world.happens(world.odds.reply_lost):
            raise ConnectionError("the server closed the connection")
        return reply

    async def _deliver(self, request):
        """A request that is on its way arrives even if its sender has died or given up."""
        world = self._world
        reply = asyncio.get_running_loop().create_future()

        def arrive():
            answered = answer(self.store, request)
            if request.method != "GET":
                trace.info("%s: %s %s: %s", self._process.name, request.method, request.target, answered.status)
                self._note_leader(request, answered)
            if not reply.done():
                reply.set_result(answered)

        slow = world.happens(world.odds.request_slow)
        delay = world.rng.uniform(1, _REQUEST_TIMEOUT + 3) if slow else world.rng.uniform(0.001, 0.02)
        later_elsewhere(delay, arrive)
        if delay > _REQUEST_TIMEOUT:
            await asyncio.sleep(_REQUEST_TIMEOUT)
            raise ConnectionError("no answer in time")
        return await reply

    def _note_leader(self, request, reply):
        address = address_of(request.target)
        stored_a_lease = address.plural == "leases" and reply.status == 200 and "dryRun" not in address.query
        if stored_a_lease and not is_page(msgspec.json.decode(reply.body)):
            self._world.judge.leader = self._process

    async def lag(self, plural):
        world = self._world
        while plural in world.late_watches:
            await asyncio.sleep(1)
        if world.happens(world.odds.watch_lags):
            await asyncio.sleep(world.rng.uniform(0, 20))
        while self._process.cut_off:
            await asyncio.sleep(10)
        if world.happens(world.odds.watch_breaks / 4):
            world.store.compact()
            raise ConnectionError("the server closed the connection")
