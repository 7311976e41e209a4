"""What the HTTP endpoint answers."""

from prometheus_client import generate_latest

from provisioner import metrics
from provisioner.csi.connection import Driver
from provisioner.sidecar.contact import FirstContact
from provisioner.sidecar.endpoint import Route
from provisioner.sidecar.leadership import Leadership

_OK = (200, b"ok")


class Health:
    def __init__(self, driver: Driver, contact: FirstContact) -> None:
        self.leadership: Leadership | None = None
        self.trouble = ""  # Any other reason for which the process is not ready.
        self._driver = driver
        self._contact = contact
        metrics.DRIVER_CONNECTED.set_function(lambda: driver.present)

    def routes(self, metrics_path: str) -> dict[str, Route]:
        return {
            "/healthz": lambda: _OK,
            "/healthz/leader-election": self._renewing,
            "/readyz": self._ready,
            metrics_path: lambda: (200, generate_latest()),
        }

    def _ready(self) -> tuple[int, bytes]:
        reasons = [
            "" if self._driver.present else f"No driver is ready at {self._driver.address}",
            self._contact.trouble,
            self.leadership.trouble if self.leadership else "",
            self.trouble,
        ]
        return (503, "\n".join(filter(None, reasons)).encode()) if any(reasons) else _OK

    def _renewing(self) -> tuple[int, bytes]:
        if self.leadership and not self.leadership.election.healthy:
            return 500, b"The leader has stopped renewing its Lease"
        return _OK
