"""What the demo runs on: a control plane, a driver, a snapshotter and the sidecar, each a process of its own."""

import os
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from provisioner.devcluster import objects, permissions
from provisioner.devcluster.moving import start_snapshotter
from provisioner.devcluster.plane import ControlPlane
from provisioner.devcluster.processes import Child, Workspace, accepts, environment_without, free_port, python_command
from provisioner.devcluster.tap import Tap
from provisioner.errors import UsageError

COMMAND = python_command("provisioner.cli.main:main")
REGION = "us-east-1"
ZONES = tuple(REGION + letter for letter in "abc")
_USER = "sidecar"


@dataclass(frozen=True)
class DemoDriver:
    package: str
    name: str
    zone_key: str
    title: str
    # What the sidecar must be told about the key, if no preset knows it.
    flags: tuple[str, ...] = ()


MOCK = DemoDriver(
    "mock",
    objects.DRIVER,
    objects.DRIVER_ZONE,
    "the mock driver",
    (f"--topology-key-map={objects.DRIVER_ZONE}={objects.ZONE}",),
)
EBS = DemoDriver(
    "ebs", "ebs.csi.aws.com", "topology.ebs.csi.aws.com/zone", "the EBS driver, on moto's stand-in for EC2"
)
DRIVERS = {driver.package: driver for driver in (MOCK, EBS)}


@dataclass(frozen=True)
class Stage:
    cluster: ControlPlane
    driver: DemoDriver
    tap: Tap
    sidecar: Child
    kubeconfig: Path
    # What a sidecar needs: the account with the stock permissions, and the driver's socket.
    sidecar_kubeconfig: Path
    socket: Path


def environment() -> dict[str, str]:
    """Without anything that could lead a child to the user's own cluster or cloud. KUBECONFIG beats --kubeconfig."""
    inherited = environment_without("KUBECONFIG", "KUBERNETES_", "AWS_", "MOTO_")
    return {name: value for name, value in inherited.items() if not name.lower().endswith("_proxy")}


def check_installed(driver: DemoDriver) -> None:
    if driver is EBS and (
        missing := [name for name in ("boto3", "moto", "flask", "flask_cors") if not find_spec(name)]
    ):
        raise UsageError(
            f"--driver=ebs needs {', '.join(missing)}. Install this package with its extra `demo`; "
            "in a checkout, `make demo ARGS=--driver=ebs` does that."
        )


@contextmanager
def set_up(driver: DemoDriver) -> Iterator[Stage]:
    with ControlPlane(users={_USER: []}) as cluster:
        cluster.controller_manager.start()
        cluster.scheduler.start()
        cluster.api.create_all(permissions.stock(_USER) + objects.zonal_nodes(ZONES, 2, driver.zone_key, driver.name))
        workspace, socket = cluster.workspace, cluster.folder / "csi.sock"
        with closing(Tap(socket, _start_driver(workspace, driver))) as tap:
            sidecar_kubeconfig = cluster.kubeconfig(_USER)
            flags = [f"--csi-address={socket}", f"--kubeconfig={sidecar_kubeconfig}", *driver.flags]
            sidecar = workspace.child("sidecar", COMMAND + flags, environment() | {"POD_NAMESPACE": objects.CSI})
            sidecar.start()
            start_snapshotter(cluster, workspace, socket, environment())
            yield Stage(cluster, driver, tap, sidecar, cluster.kubeconfig(), sidecar_kubeconfig, socket)


def _start_driver(workspace: Workspace, driver: DemoDriver) -> Path:
    socket = workspace.folder / "driver.sock"
    command = [*python_command(f"csi_provisioner_drivers.{driver.package}.main:main"), f"--endpoint=unix://{socket}"]
    env = environment() | (_start_moto(workspace) if driver is EBS else {})
    workspace.child("driver", command, env, lambda: accepts(socket)).start()
    return socket


def _start_moto(workspace: Workspace) -> dict[str, str]:
    """Returns the settings under which boto3 reaches it, and nothing else."""
    port = free_port()
    settings = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_REGION": REGION,
        "AWS_ACCESS_KEY_ID": "demo",
        "AWS_SECRET_ACCESS_KEY": "demo",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }
    command = [sys.executable, "-m", "moto.server", "--host=127.0.0.1", f"--port={port}"]
    env = environment() | settings | {"MOTO_EC2_LOAD_DEFAULT_AMIS": "false"}
    workspace.child("moto", command, env, lambda: accepts(port)).start()
    return settings
