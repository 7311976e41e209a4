"""The connection to a CSI driver, which outlives the driver's restarts.

A driver is present from the moment that it has passed Probe and said who it is, until its connection breaks or it falls
silent. Calls are sent only while it is present, so none reaches a restarted driver before we know that it is the same.

Any answer is a sign of life, also an error or a Probe that says "not ready": such a driver may still serve some claims.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Self, TypeVar

from google.protobuf.message import DecodeError, Message
from msgspec import Struct
from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type, wait_fixed

from provisioner.csi import csi_pb2 as pb
from provisioner.csi.channel import PATHS, Channel
from provisioner.csi.errors import CallFailed, Denied, NotReady, go_spelling, redacted
from provisioner.errors import UsageError

M = TypeVar("M", bound=Message)
# Given a call's full method name, its status as Go spells it, its seconds, and whether it was for an in-tree volume.
Observer = Callable[[str, str, float, bool], None]
log = logging.getLogger(__name__)

_READING_METHODS = frozenset({"ControllerGetVolume", "GetCapacity", "ListVolumes", "NodeGetInfo"})
# A driver may change its socket's mode or owner a moment after it has made it.
DENIED_SECONDS = 10
_WARN_EVERY_SECONDS = 10
PROBE_SECONDS = 10  # Between one Probe's answer and the next Probe.
SILENT_SECONDS = 25  # A driver is away when it has answered neither that Probe nor any call for this long.
_SILENCE_STEP_SECONDS = 5


class Identity(Struct, frozen=True):
    """Capabilities go by their names in the specification, those of the plugin and of its controller together."""

    name: str
    capabilities: frozenset[str]


class _WaitForDriver:
    """One wait for the driver: it warns now and then, and gives up on a socket that stays closed to us."""

    def __init__(self, address: str, denied_seconds: float) -> None:
        self._address = address
        self._denied_seconds = denied_seconds
        self._next_warning = time.monotonic() + 1
        self._denied_since: float | None = None

    def after_failure(self, state: RetryCallState) -> None:
        reason = state.outcome.exception() if state.outcome else None
        now = time.monotonic()
        if not isinstance(reason, Denied):
            self._denied_since = None
        elif self._denied_since is None:
            self._denied_since = now
        elif now - self._denied_since >= self._denied_seconds:
            raise UsageError(f"Cannot open the driver's socket {self._address}: {reason}.")
        if now >= self._next_warning:
            self._next_warning = now + _WARN_EVERY_SECONDS
            log.warning("Waiting for the driver at %s: %s", self._address, reason)


class Driver:
    """`connect` first, and keep `supervise` running.

    `fence` is called just before each `call`, and stops it by raising.
    """

    identity: Identity

    def __init__(
        self,
        address: str,
        timeout: float = 10,
        *,
        fence: Callable[[], None] | None = None,
        channel: Channel | None = None,
        denied_seconds: float = DENIED_SECONDS,
    ) -> None:
        self.address = address
        self.fence = fence
        self.observe: Observer | None = None
        self.return_listeners: list[Callable[[], None]] = []  # Called when the driver is back after an absence.
        self._timeout = timeout
        self._denied_seconds = denied_seconds
        self._channel = channel or Channel(address)
        self._present = asyncio.Event()
        self._gone = asyncio.Event()
        self._calls_in_flight = 0
        self._answers = 0

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._channel.close()

    @property
    def present(self) -> bool:
        return self._present.is_set()

    async def connect(self) -> Identity:
        """Waits, for as long as it takes, for the socket and for Probe. Raises UsageError if waiting cannot help."""
        self.identity = await self._wait_for_identity()
        self._present.set()
        return self.identity

    async def supervise(self) -> None:
        """Raises UsageError if the driver comes back as another: what we set up for the first no longer holds."""
        while True:
            async with asyncio.TaskGroup() as tasks:
                watchers = [tasks.create_task(self._notice_a_break()), tasks.create_task(self._notice_silence())]
                await self._gone.wait()
                for watcher in watchers:
                    watcher.cancel()
            self._check_same(await self._wait_for_identity())
            log.info("The driver at %s is back", self.address)
            self._gone.clear()
            self._present.set()
            for listener in self.return_listeners:
                listener()

    async def call(
        self, method: str, request: Message | bytes, reply: type[M], secrets: Iterable[str] = (), migrated: bool = False
    ) -> M:
        """Sends the request now or never, since the caller's reasons for it may not outlast a wait.

        Raises CallFailed, with the values in `secrets` taken out of its text.
        """
        if not self.present:
            raise self._not_sent(method)
        if self.fence:
            self.fence()
        return await self._send(method, request, reply, secrets, migrated)

    async def wait_if_away(self, method: str) -> bool:
        """Waits for as long as a call may take, and returns whether it had to wait. Raises CallFailed."""
        if self.present:
            return False
        try:
            async with asyncio.timeout(self._timeout):
                return await self._present.wait()
        except TimeoutError:
            raise self._not_sent(method) from None

    async def wait_until_away_for(self, seconds: float) -> None:
        with suppress(TimeoutError):
            while True:
                await self._gone.wait()
                async with asyncio.timeout(seconds):
                    await self._present.wait()

    async def answers_probe(self) -> bool:
        """Asks now, for a caller who has a reason to doubt `present`."""
        return await self._probe(self._timeout)

    def _not_sent(self, method: str) -> CallFailed:
        detail = f"nothing answers at {self.address}; check the driver's container"
        return CallFailed(method, "UNAVAILABLE", detail, sent=False)

    def _mark_away(self, reason: str) -> None:
        log.warning("The driver at %s is away: %s", self.address, reason)
        self._present.clear()
        self._gone.set()

    async def _notice_a_break(self) -> None:
        await self._channel.wait_until_broken()
        self._mark_away("its connection has closed")

    async def _notice_silence(self) -> None:
        while True:
            await asyncio.sleep(PROBE_SECONDS)
            # A busy driver may get to the Probe only after the calls before it, which may take their whole timeout.
            patience = max(SILENT_SECONDS, self._timeout if self._calls_in_flight else 0)
            if await self._stays_silent_for(patience):
                self._mark_away(f"it has answered nothing, not even Probe, for {patience:g} s")
                return

    async def _stays_silent_for(self, seconds: float) -> bool:
        """The time is counted in steps, so that a pause of our own process, however long, counts as only one."""
        probe = asyncio.create_task(self._probe(timeout=None))
        silence = 0
        try:
            while silence < seconds and not probe.done():
                answers = self._answers
                await asyncio.wait([probe], timeout=_SILENCE_STEP_SECONDS)
                silence = silence + _SILENCE_STEP_SECONDS if self._answers == answers else 0
            return not probe.done()
        finally:
            probe.cancel()

    async def _probe(self, timeout: float | None) -> bool:
        """Whether it was answered. It is left out of the metrics of calls, which dashboards read as work."""
        try:
            await self._channel.send("Probe", b"", timeout)
        except CallFailed as failure:
            return failure.answered
        return True

    async def _send(
        self, method: str, request: Message | bytes, reply: type[M], secrets: Iterable[str] = (), migrated: bool = False
    ) -> M:
        data = request if isinstance(request, bytes) else request.SerializeToString()
        began = time.monotonic()
        code = "CANCELLED"
        self._calls_in_flight += 1
        try:
            answer = await self._channel.send(method, data, self._timeout)
            code = "OK"
            self._answers += 1
            return reply.FromString(answer)
        except CallFailed as failure:
            code = failure.code
            self._answers += failure.answered
            raise CallFailed(method, code, redacted(failure.detail, secrets), answered=failure.answered) from None
        except DecodeError:
            raise CallFailed(method, "UNAVAILABLE", "the driver's reply cannot be decoded", answered=False) from None
        finally:
            self._calls_in_flight -= 1
            if self.observe:
                self.observe(PATHS[method], go_spelling(code), time.monotonic() - began, migrated)

    def _check_same(self, found: Identity) -> None:
        if found != self.identity:
            changed = ", ".join(sorted(found.capabilities ^ self.identity.capabilities)) or "none"
            raise UsageError(
                f"The driver {self.identity.name} came back as {found.name} (changed capabilities: {changed}). "
                "Exiting, so that a restart picks that up."
            )

    async def _wait_for_identity(self) -> Identity:
        wait = _WaitForDriver(self.address, self._denied_seconds)
        retrying = AsyncRetrying(
            retry=retry_if_exception_type(NotReady), wait=wait_fixed(0.2), before_sleep=wait.after_failure
        )
        identity: Identity = await retrying(self._identify)
        return identity

    async def _identify(self) -> Identity:
        await self._channel.open()
        try:
            probe = await self._send("Probe", pb.ProbeRequest(), pb.ProbeResponse)
            if probe.HasField("ready") and not probe.ready.value:
                raise NotReady("its Probe says that it is not ready")
            return await self._ask_identity()
        except CallFailed as failure:
            if failure.code == "UNIMPLEMENTED":
                raise UsageError(f"{self.address} is not the socket of a CSI controller: {failure}") from None
            raise NotReady(str(failure)) from None

    async def _ask_identity(self) -> Identity:
        info = await self._send("GetPluginInfo", pb.GetPluginInfoRequest(), pb.GetPluginInfoResponse)
        if not info.name:
            raise UsageError(f"The driver at {self.address} gives no name in GetPluginInfo.")
        plugin = await self._send(
            "GetPluginCapabilities", pb.GetPluginCapabilitiesRequest(), pb.GetPluginCapabilitiesResponse
        )
        controller = await self._send(
            "ControllerGetCapabilities", pb.ControllerGetCapabilitiesRequest(), pb.ControllerGetCapabilitiesResponse
        )
        services = {capability.service.type for capability in plugin.capabilities}
        calls = {capability.rpc.type for capability in controller.capabilities}
        names = [name for name, number in pb.PluginCapability.Service.Type.items() if number in services]
        names += [name for name, number in pb.ControllerServiceCapability.RPC.Type.items() if number in calls]
        return Identity(info.name, frozenset(names) - {"UNKNOWN"})


class ReadOnlyDriver(Driver):
    """A connection that sends only the calls that are known to change nothing. Those can safely wait for the driver."""

    async def call(
        self, method: str, request: Message | bytes, reply: type[M], secrets: Iterable[str] = (), migrated: bool = False
    ) -> M:
        if method not in _READING_METHODS:
            raise RuntimeError(f"{method} cannot be sent on a read-only connection")
        await self.wait_if_away(method)
        return await super().call(method, request, reply, secrets, migrated)
