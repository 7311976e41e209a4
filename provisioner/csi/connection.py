"""The connection to a CSI driver, which outlives the driver's restarts.

A driver is present from the moment that it has passed Probe and said who it is, until its connection breaks. Calls
are sent only while it is present, so no call reaches a restarted driver before we know that it is still the same one.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from typing import Self, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message
from msgspec import Struct
from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type, wait_fixed

from provisioner.csi import csi_pb2 as pb
from provisioner.csi.address import target_of, why_denied
from provisioner.csi.errors import CallFailed, go_spelling, made_by_grpc, redacted
from provisioner.errors import UsageError

M = TypeVar("M", bound=Message)
# Given a call's full method name, its status as Go spells it, its seconds, and whether it was for an in-tree volume.
Observer = Callable[[str, str, float, bool], None]
log = logging.getLogger(__name__)

_PATHS = {
    method.name: f"/{service.full_name}/{method.name}"
    for service in pb.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}
_READING_METHODS = frozenset({"ControllerGetVolume", "GetCapacity", "ListVolumes", "NodeGetInfo"})
_OPTIONS = (
    ("grpc.default_authority", "localhost"),
    ("grpc.enable_http_proxy", 0),
    ("grpc.enable_retries", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.max_receive_message_length", 64 << 20),
    # A long error message must not turn into RESOURCE_EXHAUSTED.
    ("grpc.max_metadata_size", 1 << 20),
    # Pings that measure bandwidth are of no use on a local socket, and some servers hang up on them.
    ("grpc.http2.bdp_probe", 0),
)
# A driver may change its socket's mode or owner a moment after it has made it.
DENIED_SECONDS = 10
_WARN_EVERY_SECONDS = 10


class Identity(Struct, frozen=True):
    """Capabilities go by their names in the specification, those of the plugin and of its controller together."""

    name: str
    capabilities: frozenset[str]


class _NotReady(Exception):
    """The driver cannot be used yet, for the reason in the message."""


class _Denied(_NotReady):
    """This process may not open the socket."""


class _Wait:
    """One wait for the driver: it warns now and then, and gives up on a socket that stays closed to us."""

    def __init__(self, address: str, denied_seconds: float) -> None:
        self._address = address
        self._denied_seconds = denied_seconds
        self._next_warning = time.monotonic() + 1
        self._denied_since: float | None = None

    def after_failure(self, state: RetryCallState) -> None:
        reason = state.outcome.exception() if state.outcome else None
        now = time.monotonic()
        if not isinstance(reason, _Denied):
            self._denied_since = None
        elif self._denied_since is None:
            self._denied_since = now
        elif now - self._denied_since >= self._denied_seconds:
            raise UsageError(f"Cannot open the driver's socket {self._address}: {reason}.")
        if now >= self._next_warning:
            self._next_warning = now + _WARN_EVERY_SECONDS
            log.warning("Waiting for the driver at %s: %s", self._address, reason)


class Driver:
    """`connect` first, and keep `supervise` running: calls wait while the driver is away.

    `fence` is called just before each `call`, and stops it by raising. A process that takes part in no leader election
    gives None.
    """

    identity: Identity

    def __init__(
        self,
        address: str,
        timeout: float = 10,
        *,
        fence: Callable[[], None] | None,
        observe: Observer | None = None,
        denied_seconds: float = DENIED_SECONDS,
    ) -> None:
        self._address = address
        self._timeout = timeout
        self._fence = fence
        self._observe = observe
        self._denied_seconds = denied_seconds
        self._channel = grpc.aio.insecure_channel(target_of(address), _OPTIONS)
        self._methods: dict[str, grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]] = {}
        self._present = asyncio.Event()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._channel.close(None)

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
            await self._channel.wait_for_state_change(grpc.ChannelConnectivity.READY)
            self._present.clear()
            log.info("Connecting to the driver at %s again", self._address)
            found = await self._wait_for_identity()
            if found != self.identity:
                changed = ", ".join(sorted(found.capabilities ^ self.identity.capabilities)) or "none"
                raise UsageError(
                    f"The driver {self.identity.name} came back as {found.name} (changed capabilities: {changed}). "
                    "Exiting, so that a restart picks that up."
                )
            self._present.set()

    async def call(
        self, method: str, request: Message | bytes, reply: type[M], secrets: Iterable[str] = (), migrated: bool = False
    ) -> M:
        """Raises CallFailed, with the values in `secrets` taken out of its text."""
        await self.wait_if_away(method)
        if self._fence:
            self._fence()
        return await self._send(method, request, reply, secrets, migrated)

    async def wait_if_away(self, method: str) -> bool:
        """Returns whether it had to wait. Raises CallFailed."""
        if self.present:
            return False
        try:
            return await asyncio.wait_for(self._present.wait(), self._timeout)
        except TimeoutError:
            detail = f"nothing answers at {self._address}; check the driver's container"
            raise CallFailed(method, "UNAVAILABLE", detail, sent=False) from None

    async def _send(
        self, method: str, request: Message | bytes, reply: type[M], secrets: Iterable[str] = (), migrated: bool = False
    ) -> M:
        if method not in self._methods:
            self._methods[method] = self._channel.unary_unary(_PATHS[method])
        data = request if isinstance(request, bytes) else request.SerializeToString()
        began = time.monotonic()
        code = "CANCELLED"
        try:
            answer = await self._methods[method](data, timeout=self._timeout)
            code = "OK"
            return reply.FromString(answer)
        except grpc.aio.AioRpcError as error:
            code = error.code().name
            detail = error.details() or "no detail"
            raise CallFailed(method, code, redacted(detail, secrets), answered=not made_by_grpc(detail)) from None
        except DecodeError:
            raise CallFailed(method, "UNAVAILABLE", "the driver's reply cannot be decoded", answered=False) from None
        finally:
            if self._observe:
                self._observe(_PATHS[method], go_spelling(code), time.monotonic() - began, migrated)

    async def _wait_for_identity(self) -> Identity:
        wait = _Wait(self._address, self._denied_seconds)
        retrying = AsyncRetrying(
            retry=retry_if_exception_type(_NotReady), wait=wait_fixed(0.2), before_sleep=wait.after_failure
        )
        identity: Identity = await retrying(self._identify)
        return identity

    async def _identify(self) -> Identity:
        await self._open()
        try:
            probe = await self._send("Probe", pb.ProbeRequest(), pb.ProbeResponse)
            if probe.HasField("ready") and not probe.ready.value:
                raise _NotReady("its Probe says that it is not ready")
            return await self._ask_identity()
        except CallFailed as failure:
            if failure.code == "UNIMPLEMENTED":
                raise UsageError(f"{self._address} is not the socket of a CSI controller: {failure}") from None
            raise _NotReady(str(failure)) from None

    async def _open(self) -> None:
        try:
            await asyncio.wait_for(self._channel.channel_ready(), 1)
        except TimeoutError:
            if denial := why_denied(self._address):
                raise _Denied(denial) from None
            raise _NotReady(
                "nothing listens there. Check --csi-address, and that both containers mount its folder"
            ) from None

    async def _ask_identity(self) -> Identity:
        info = await self._send("GetPluginInfo", pb.GetPluginInfoRequest(), pb.GetPluginInfoResponse)
        if not info.name:
            raise UsageError(f"The driver at {self._address} gives no name in GetPluginInfo.")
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
    """A connection that sends only the calls that are known to change nothing."""

    def __init__(self, address: str, timeout: float = 10, *, observe: Observer | None = None) -> None:
        super().__init__(address, timeout, fence=None, observe=observe)

    async def call(
        self, method: str, request: Message | bytes, reply: type[M], secrets: Iterable[str] = (), migrated: bool = False
    ) -> M:
        if method not in _READING_METHODS:
            raise RuntimeError(f"{method} cannot be sent on a read-only connection")
        return await super().call(method, request, reply, secrets, migrated)
