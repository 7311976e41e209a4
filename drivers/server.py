"""A threaded gRPC server on a Unix socket, the same for every driver."""

import argparse
import logging
import re
import signal
import socket
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.descriptor import FileDescriptor
from google.protobuf.message_factory import GetMessageClass

from provisioner.csi import csi_pb2 as csi
from provisioner.errors import UsageError

from .spec import Status, check_required

log = logging.getLogger(__name__)

Hook = Callable[[str, Any, Callable[[], Any]], Any]
"""hook(method, request, proceed) -> response. It may block, raise Status at any point, or edit the reply."""

MAX_REQUEST_BYTES = 64 << 20
# Clients drop a status whose trailers pass 8 KiB, and a character outside ASCII takes up to 12 bytes there.
MAX_STATUS_CHARACTERS = 600
STOP_GRACE_SECONDS = 5.0


class _ThreadPerCall(ThreadPoolExecutor):
    """Blocked calls never starve the others, as they would in a pool, and never keep the process from exiting."""

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()

        def run() -> None:
            try:
                future.set_result(fn(*args, **kwargs))
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return future


class Server:
    """Serves CreateVolume with the method `create_volume` of its service's object, and so on for every call."""

    # The flag that an error about the socket's path tells the user to change.
    path_flag = "--endpoint"

    def __init__(
        self, services: Mapping[str, object], hook: Hook | None = None, protocol: FileDescriptor = csi.DESCRIPTOR
    ) -> None:
        self.hook = hook
        self._protocol = protocol
        self._services = services
        self._running: grpc.Server | None = None

    def start(self, path: str | Path) -> None:
        if self._running:
            raise RuntimeError("The driver is already running.")
        path = Path(path).absolute()
        _check_free(path, self.path_flag)
        options = [("grpc.max_receive_message_length", MAX_REQUEST_BYTES)]
        server = grpc.server(_ThreadPerCall(), handlers=list(self._handlers()), options=options)
        # gRPC reads the address as a URI.
        server.add_insecure_port("unix:" + re.sub("[%?# ]", lambda match: f"%{ord(match[0]):02X}", str(path)))
        server.start()
        self._running = server

    def stop(self, grace: float = 0) -> None:
        """Close the socket. Callers still waiting after `grace` seconds see UNAVAILABLE, and their work goes on."""
        server, self._running = self._running, None
        if server:
            server.stop(grace).wait()

    def dispatch(self, method: str, request: Any, handler: Callable[[Any], Any]) -> Any:
        """What `proceed` runs. A driver overrides it to act on every call."""
        check_required(method, request)
        return handler(request)

    def _handlers(self) -> Iterable[grpc.GenericRpcHandler]:
        for name, implementation in self._services.items():
            service = self._protocol.services_by_name[name]
            methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {}
            for method in service.methods:
                snake_case = re.sub("(?<=.)(?=[A-Z])", "_", method.name).lower()
                if hasattr(implementation, snake_case):
                    methods[method.name] = grpc.unary_unary_rpc_method_handler(
                        partial(self._call, method.name, getattr(implementation, snake_case)),
                        GetMessageClass(method.input_type).FromString,
                        GetMessageClass(method.output_type).SerializeToString,
                    )
            yield grpc.method_handlers_generic_handler(service.full_name, methods)

    def _call(self, method: str, handler: Callable[[Any], Any], request: Any, context: grpc.ServicerContext) -> Any:
        proceed = partial(self.dispatch, method, request, handler)
        hook = self.hook  # Another thread may replace it.
        try:
            return hook(method, request, proceed) if hook else proceed()
        except Status as status:
            log.info("%s: %s: %r", method, status.code.name, status.message)
            context.abort(status.code, status.message[:MAX_STATUS_CHARACTERS])
        except Exception as error:
            log.exception("%s failed", method)
            context.abort(
                grpc.StatusCode.INTERNAL, f"{method} failed with {type(error).__name__}: see the driver's log."
            )


def _check_free(path: Path, flag: str) -> None:
    """gRPC would take over the socket of a live server, and would not say why it cannot bind."""
    try:
        if path.is_socket():
            with socket.socket(socket.AF_UNIX) as probe:
                if probe.connect_ex(str(path)) == 0:
                    raise UsageError(f"Another process is serving on {path}. Stop it, or choose another {flag}.")
            path.unlink()
        with socket.socket(socket.AF_UNIX) as probe:
            probe.bind(str(path))
        path.unlink()
    except OSError as error:
        raise UsageError(
            f"Cannot listen on {path}: {error.strerror or error}. "
            f"Give {flag} a path of at most 100 bytes, not yet taken, in a writable folder."
        ) from None


def endpoint(text: str) -> Path:
    """The argparse type of --endpoint."""
    path = text.removeprefix("unix://").removeprefix("unix:")
    if not path or "://" in path:
        raise argparse.ArgumentTypeError(f"{text!r} is not a Unix socket. Write unix:///path/to/csi.sock")
    return Path(path)


def serve(servers: Mapping[Path, Server]) -> None:
    """Start each server on its socket, in order, and run until SIGTERM or SIGINT."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger(__package__).setLevel(logging.INFO)
    # Blocked before any thread starts, so that every thread inherits the mask and only sigwait sees them.
    signals = {signal.SIGTERM, signal.SIGINT}
    signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    with ExitStack() as running:
        for path, server in servers.items():
            server.start(path)
            running.callback(server.stop, STOP_GRACE_SECONDS)
            log.info("Serving on %s", path)
        signal.sigwait(signals)
