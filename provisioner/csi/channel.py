"""gRPC to a driver's socket: bytes go in, and bytes or a CallFailed come out."""

import asyncio

import grpc

from provisioner.csi import csi_pb2 as pb
from provisioner.csi.address import target_of, why_denied
from provisioner.csi.errors import CallFailed, Denied, NotReady, made_by_grpc

PATHS = {
    method.name: f"/{service.full_name}/{method.name}"
    for service in pb.DESCRIPTOR.services_by_name.values()
    for method in service.methods
}
_NEVER = 2**31 - 1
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
    # A channel that goes idle closes its connection, which would look like a restart of the driver.
    ("grpc.client_idle_timeout_ms", _NEVER),
)


class Channel:
    """Build it inside the running event loop."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._grpc = grpc.aio.insecure_channel(target_of(address), _OPTIONS)
        self._methods: dict[str, grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]] = {}

    async def open(self) -> None:
        """Raises NotReady if there is no connection after a second."""
        try:
            async with asyncio.timeout(1):
                await self._grpc.channel_ready()
        except TimeoutError:
            if denial := why_denied(self._address):
                raise Denied(denial) from None
            raise NotReady(
                "nothing listens there. Check --csi-address, and that both containers mount its folder"
            ) from None

    async def wait_until_broken(self) -> None:
        await self._grpc.wait_for_state_change(grpc.ChannelConnectivity.READY)

    async def send(self, method: str, request: bytes, timeout: float | None) -> bytes:
        if method not in self._methods:
            self._methods[method] = self._grpc.unary_unary(PATHS[method])
        try:
            return await self._methods[method](request, timeout=timeout)
        except grpc.aio.AioRpcError as error:
            detail = error.details() or "no detail"
            raise CallFailed(method, error.code().name, detail, answered=not made_by_grpc(detail)) from None

    async def close(self) -> None:
        await self._grpc.close(None)
