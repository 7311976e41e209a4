"""Registers the driver with the kubelet, which is the job of the node-driver-registrar sidecar in other drivers."""

import logging

from ..server import Server
from . import registration_pb2 as pb

log = logging.getLogger(__name__)


class Registration:
    def __init__(self, driver_name: str, endpoint: str) -> None:
        self._driver_name = driver_name
        self._endpoint = endpoint

    def get_info(self, _: object) -> pb.PluginInfo:
        return pb.PluginInfo(
            type="CSIPlugin", name=self._driver_name, endpoint=self._endpoint, supported_versions=["1.0.0"]
        )

    def notify_registration_status(self, status: pb.RegistrationStatus) -> pb.RegistrationStatusResponse:
        if status.plugin_registered:
            log.info("The kubelet has registered %s", self._driver_name)
        else:
            log.error("The kubelet refused to register %s, and will try again: %s", self._driver_name, status.error)
        return pb.RegistrationStatusResponse()


class Registrar(Server):
    """Serves a socket in the kubelet's plugins_registry. `endpoint` is where the kubelet finds the driver itself."""

    path_flag = "--plugin-registration-path"

    def __init__(self, driver_name: str, endpoint: str) -> None:
        super().__init__({"Registration": Registration(driver_name, endpoint)}, protocol=pb.DESCRIPTOR)
