"""Sits between a sidecar and any driver, to see what is really said and to lose a reply."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import grpc

from provisioner.csi import csi_pb2 as csi
from provisioner.csi.connection import ReadOnlyDriver
from provisioner.csi.listing import list_volumes

_TIMEOUT = 60


class Creation(NamedTuple):
    request: csi.CreateVolumeRequest
    volume: csi.Volume


class Tap(grpc.GenericRpcHandler):
    """Passes every call on as it is. While `replies` is cleared, the replies to CreateVolume are held back."""

    def __init__(self, socket: Path, driver_socket: Path) -> None:
        self.creations: dict[str, Creation] = {}
        self.replies = threading.Event()
        self.replies.set()
        self._driver_socket = driver_socket
        self._driver = grpc.insecure_channel(f"unix:{driver_socket}", [("grpc.default_authority", "localhost")])
        self._server = grpc.server(ThreadPoolExecutor(16), handlers=[self])
        self._server.add_insecure_port(f"unix:{socket}")
        self._server.start()

    def close(self) -> None:
        self.replies.set()
        self._server.stop(0).wait()
        self._driver.close()

    def disks(self) -> list[csi.Volume]:
        """What the driver says exists."""

        async def ask() -> list[csi.Volume]:
            async with ReadOnlyDriver(str(self._driver_socket), _TIMEOUT) as driver:
                await asyncio.wait_for(driver.connect(), _TIMEOUT)
                return await list_volumes(driver)

        return asyncio.run(ask())

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[Any, Any]":
        return grpc.unary_unary_rpc_method_handler(partial(self._pass_on, handler_call_details.method))

    def _ask(self, method: str, request: bytes) -> bytes:
        call: grpc.UnaryUnaryMultiCallable[bytes, bytes] = self._driver.unary_unary(method)
        return call(request, timeout=_TIMEOUT)

    def _pass_on(self, method: str, request: bytes, context: grpc.ServicerContext) -> bytes:
        try:
            reply = self._ask(method, request)
        except grpc.RpcError as error:
            context.abort(error.code(), error.details() or "")
        if method.endswith("/CreateVolume"):
            asked = csi.CreateVolumeRequest.FromString(request)
            self.creations[asked.name] = Creation(asked, csi.CreateVolumeResponse.FromString(reply).volume)
            self.replies.wait()
        return reply
