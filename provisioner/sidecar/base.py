"""What a sidecar and a dry run share: signals, the HTTP endpoint, and reaching the driver and the API server."""

import asyncio
import logging
import signal
import socket
from abc import ABC, abstractmethod
from contextlib import AsyncExitStack

from prometheus_client import generate_latest

from provisioner import __version__, metrics
from provisioner.csi.connection import Driver
from provisioner.kube.client import Client
from provisioner.kube.config import Config
from provisioner.sidecar import endpoint
from provisioner.sidecar.contact import FirstContact
from provisioner.sidecar.settings import Settings
from provisioner.sidecar.tasks import until_first_ends
from provisioner.topology.intree import plugin_for
from provisioner.topology.policy import check_policy

log = logging.getLogger(__name__)


class BaseSidecar(ABC):
    """Build it inside the running event loop. Its connections are closed with `resources`."""

    def __init__(self, settings: Settings, cluster: Config, resources: AsyncExitStack) -> None:
        self._settings = settings
        self._cluster = cluster
        self._resources = resources
        self._stopping = asyncio.Event()
        self._call_metrics: metrics.CallMetrics | None = None
        self._driver = self._new_driver()
        self._own_client = self._new_client()
        self._contact = FirstContact(self._own_client)
        resources.push_async_exit(self._driver)
        resources.push_async_exit(self._own_client)

    async def run(self, listener: socket.socket | None) -> int:
        """Returns the exit status: 0 after a signal, and 1 if the work ended by itself."""
        log.info("csi-provisioner %s", __version__)
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, self._stopping.set)
        metrics.DRIVER_CONNECTED.set_function(lambda: self._driver.present)
        serving = [endpoint.serve(listener, self._routes())] if listener else []
        await until_first_ends(self._live(), self._stop_on_signal(), *serving)
        await self._after_work()
        return 0 if self._stopping.is_set() else 1

    def _routes(self) -> dict[str, endpoint.Route]:
        def ready() -> tuple[int, bytes]:
            trouble = "\n".join(filter(None, self._reasons_not_ready()))
            return (503, trouble.encode()) if trouble else (200, b"ok")

        def renewing() -> tuple[int, bytes]:
            return (200, b"ok") if self._renews() else (500, b"The leader has stopped renewing its Lease")

        return {
            "/healthz": lambda: (200, b"ok"),
            "/healthz/leader-election": renewing,
            "/readyz": ready,
            self._settings.metrics_path: lambda: (200, generate_latest()),
        }

    async def _live(self) -> None:
        async def reach_the_api_server() -> None:
            await self._contact.make()
            await asyncio.Future()

        # Work does not wait for the first contact, whose only job is to fail loudly and to tell /readyz.
        await until_first_ends(reach_the_api_server(), self._serve_the_driver())

    async def _serve_the_driver(self) -> None:
        name = (await self._driver.connect()).name
        self._call_metrics = metrics.CallMetrics(name, migrates=plugin_for(name) is not None)
        log.info("Connected to the driver %s at %s", name, self._settings.csi_address)
        check_policy(self._settings.policy, name)
        await until_first_ends(self._work(), self._driver.supervise())

    async def _stop_on_signal(self) -> None:
        await self._stopping.wait()
        log.info("Stopping")
        await self._finish_work()

    def _observe(self, method: str, code: str, seconds: float, migrated: bool) -> None:
        """The metric's labels depend on the driver's name, so the calls that ask for the name are not counted."""
        if self._call_metrics:
            self._call_metrics.observe(method, code, seconds, migrated)

    def _reasons_not_ready(self) -> list[str]:
        driver = "" if self._driver.present else f"No driver is ready at {self._settings.csi_address}"
        return [driver, self._contact.trouble]

    def _renews(self) -> bool:
        return True

    @abstractmethod
    def _new_driver(self) -> Driver: ...

    @abstractmethod
    def _new_client(self) -> Client: ...

    @abstractmethod
    async def _work(self) -> None:
        """Runs once the driver is known. If it returns, the process ends."""

    @abstractmethod
    async def _finish_work(self) -> None:
        """Runs after a signal, while the work still goes on."""

    @abstractmethod
    async def _after_work(self) -> None:
        """Runs when all work has stopped."""
