"""The sidecar's start: everything that can be refused is checked before the heavy imports."""

import gc
import logging
import os
import signal
import socket
import sys
import time

from provisioner import __version__, logs
from provisioner.cli.sidecar import flags
from provisioner.cli.sidecar.gates import gate_warnings
from provisioner.errors import UsageError
from provisioner.kube import config
from provisioner.sidecar import endpoint
from provisioner.sidecar.settings import Settings

log = logging.getLogger(__name__)


def main(argv: list[str]) -> int:
    settings = flags.parse(argv)
    if settings.version:
        print(f"csi-provisioner {__version__}")
        return 0
    # As a container's first process we would otherwise ignore it until the event loop runs.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    logs.configure(settings.v, settings.logging_format)
    for warning in gate_warnings(settings.gates):
        log.warning("%s", warning)
    _check_environment(settings)
    listener = _listen(settings)
    cluster = config.for_sidecar(settings.kubeconfig, settings.master)

    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    # A credential plugin is started with exec at once, so gRPC need not prepare for a fork.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    gc.disable()
    _import_aiohttp_without_system_cas()
    import uvloop

    from provisioner.csi.channel import Channel
    from provisioner.kube.clock import Clock
    from provisioner.sidecar.process import this_process
    from provisioner.sidecar.run import run
    from provisioner.sidecar.wiring import ApiServer

    # Modules live for ever and the caches hold no cycles, so the collector has little to find. Leaving it off for the
    # imports saves a tenth of the start.
    gc.freeze()
    gc.set_threshold(20_000, 20, 20)
    gc.enable()

    async def run_here() -> int:
        process = this_process(settings, cluster, listener)
        clock = Clock(time.monotonic, time.time)
        return await run(settings, process, clock, ApiServer(cluster), Channel(settings.csi_address))

    try:
        return uvloop.run(run_here())
    except UsageError:
        raise
    except Exception:
        log.exception("The sidecar cannot go on")
        return 1


def _listen(settings: Settings) -> socket.socket | None:
    """A dry run is given the arguments of the sidecar beside it, and must not take that one's port."""
    if settings.dry_run:
        return endpoint.listen(settings.dry_run_endpoint, "--dry-run-endpoint") if settings.dry_run_endpoint else None
    return endpoint.listen(settings.http_endpoint) if settings.http_endpoint else None


def _import_aiohttp_without_system_cas() -> None:
    """It would parse them for default TLS contexts, which we never use.

    That is a third of all the instructions that the sidecar's imports take, and those are most of its start.
    """
    original = os.environ.get("SSL_CERT_FILE")
    os.environ["SSL_CERT_FILE"] = os.devnull
    import aiohttp  # noqa: F401

    if original is None:
        del os.environ["SSL_CERT_FILE"]
    else:
        os.environ["SSL_CERT_FILE"] = original


def _check_environment(settings: Settings) -> None:
    needs = {}
    if settings.node_deployment:
        needs["NODE_NAME"] = "--node-deployment needs it: set it from the field spec.nodeName"
    if settings.enable_capacity and settings.capacity_ownerref_level >= 0:
        needs["POD_NAME"] = (
            "--enable-capacity needs it: set it from the field metadata.name, or give --capacity-ownerref-level=-1"
        )
    for variable, remedy in needs.items():
        if not os.environ.get(variable):
            raise UsageError(f"The environment variable {variable} is not set. {remedy}.")
    if settings.enable_capacity and not config.own_namespace(default=""):
        raise UsageError("--enable-capacity needs the variable NAMESPACE: set it from the field metadata.namespace.")
