"""The connection to a CSI driver, which outlives the driver's restarts."""

import asyncio
import logging
import os
import stat
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Self, TypeVar
from urllib.parse import quote

import grpc
from google.protobuf.message import DecodeError, Message

from provisioner.csi import csi_pb2 as pb
from provisioner.csi.errors import CallFailed, go_spelling, redacted
from provisioner.errors import UsageError

M = TypeVar("M", bound=Message)
log = logging.getLogger(__name__)

_SERVICES = {
    method.name: service.full_name for service in pb.DESCRIPTOR.services_by_name.values() for method in service.methods
}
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
_COMPLAIN_SECONDS = 10


@dataclass(frozen=True)
class Identity:
    """Capabilities go by their names in the specification, those of the plugin and of its controller together."""

    name: str
    capabilities: frozenset[str]


def _path_of(address: str) -> str:
    return address.removeprefix("unix://").removeprefix("unix:")


def _why_unreachable(address: str) -> str:
    path = _path_of(address)
    # What lies in a folder that we may not enter cannot be seen.
    for place, needed in ((os.path.dirname(path), os.X_OK), (path, os.W_OK)):
        if os.path.exists(place) and not os.access(place, needed):
            return (
                f"user {os.getuid()} has no permission for {place}, which belongs to user {os.stat(place).st_uid}. "
                "Set this container's securityContext.runAsUser to the driver's user"
            )
    return "nothing listens there. Check --csi-address, and that both containers mount its folder"


def target_of(address: str) -> str:
    """A gRPC target for a path, a unix: URL or, as the Go sidecar allows, a host and port."""
    if address.startswith("dns:") or ("/" not in address and address.rpartition(":")[2].isdecimal() and ":" in address):
        return address
    path = _path_of(address)
    if not path or "://" in path:
        raise UsageError(f"--csi-address={address!r} is not a socket. Give a path, or unix:///PATH.")
    if len(os.fsencode(path)) > 107:
        raise UsageError(f"--csi-address={address!r} is longer than the 107 bytes that a socket's path may have.")
    if os.path.exists(path) and not stat.S_ISSOCK(os.stat(path).st_mode):
        raise UsageError(
            f"--csi-address={address!r} exists, but is not a socket. Give the path that the driver serves."
        )
    return f"unix:{quote(path)}"


class Driver:
    """`connect` first, and keep `supervise` running: calls wait while the driver is away.

    `observe` gets each call's method, status, seconds and whether it was for an in-tree volume. `guard` is called just
    before each call, and stops it by raising.
    """

    identity: Identity

    def __init__(self, address: str, timeout: float = 10) -> None:
        self.observe: Callable[[str, str, float, bool], None] = lambda *_: None
        self.guard: Callable[[], None] = lambda: None
        self._address, self._timeout = address, timeout
        self._channel = grpc.aio.insecure_channel(target_of(address), _OPTIONS)
        self._methods: dict[str, grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]] = {}
        self._present = asyncio.Event()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._channel.close(None)

    async def connect(self) -> Identity:
        """Waits, for as long as it takes, for the socket and for Probe."""
        self.identity = await self._identify()
        self._present.set()
        return self.identity

    async def supervise(self) -> None:
        """Raises UsageError if the driver comes back as another: what we set up for the first no longer holds."""
        while True:
            await self._channel.wait_for_state_change(grpc.ChannelConnectivity.READY)
            self._present.clear()
            log.info("Connecting to the driver at %s again", self._address)
            found = await self._identify()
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
        self.guard()
        return await self._call(method, request, reply, secrets, migrated)

    async def wait_if_away(self, method: str) -> bool:
        """Returns whether it had to wait. Raises CallFailed."""
        if self._present.is_set():
            return False
        try:
            return await asyncio.wait_for(self._present.wait(), self._timeout)
        except TimeoutError:
            detail = f"nothing answers at {self._address}; check the driver's container"
            raise CallFailed(method, "UNAVAILABLE", detail, sent=False) from None

    async def _call(
        self, method: str, request: Message | bytes, reply: type[M], secrets: Iterable[str] = (), migrated: bool = False
    ) -> M:
        if method not in self._methods:
            self._methods[method] = self._channel.unary_unary(f"/{_SERVICES[method]}/{method}")
        data = request if isinstance(request, bytes) else request.SerializeToString()
        began, code = time.monotonic(), "CANCELLED"
        try:
            answer = await self._methods[method](data, timeout=self._timeout)
            code = "OK"
            return reply.FromString(answer)
        except grpc.aio.AioRpcError as error:
            code = error.code().name
            raise CallFailed(method, code, redacted(error.details() or "no detail", secrets)) from None
        except DecodeError:
            raise CallFailed(method, "UNAVAILABLE", "the driver's reply cannot be decoded") from None
        finally:
            self.observe(f"/{_SERVICES[method]}/{method}", go_spelling(code), time.monotonic() - began, migrated)

    async def _identify(self) -> Identity:
        complained = time.monotonic() - _COMPLAIN_SECONDS + 1
        while True:
            try:
                await asyncio.wait_for(self._channel.channel_ready(), 1)
                probe = await self._call("Probe", pb.ProbeRequest(), pb.ProbeResponse)
                if probe.ready.value or not probe.HasField("ready"):
                    return await self._ask_identity()
                trouble = "its Probe says that it is not ready"
            except TimeoutError:
                trouble = _why_unreachable(self._address)
            except CallFailed as failure:
                if failure.code == "UNIMPLEMENTED":
                    raise UsageError(f"{self._address} is not the socket of a CSI controller: {failure}") from None
                trouble = str(failure)
            if time.monotonic() - complained >= _COMPLAIN_SECONDS:
                complained = time.monotonic()
                log.warning("Waiting for the driver at %s: %s", self._address, trouble)
            await asyncio.sleep(0.2)

    async def _ask_identity(self) -> Identity:
        info = await self._call("GetPluginInfo", pb.GetPluginInfoRequest(), pb.GetPluginInfoResponse)
        if not info.name:
            raise UsageError(f"The driver at {self._address} gives no name in GetPluginInfo.")
        plugin = await self._call(
            "GetPluginCapabilities", pb.GetPluginCapabilitiesRequest(), pb.GetPluginCapabilitiesResponse
        )
        controller = await self._call(
            "ControllerGetCapabilities", pb.ControllerGetCapabilitiesRequest(), pb.ControllerGetCapabilitiesResponse
        )
        services = {capability.service.type for capability in plugin.capabilities}
        calls = {capability.rpc.type for capability in controller.capabilities}
        names = [name for name, number in pb.PluginCapability.Service.Type.items() if number in services]
        names += [name for name, number in pb.ControllerServiceCapability.RPC.Type.items() if number in calls]
        return Identity(info.name, frozenset(names) - {"UNKNOWN"})
