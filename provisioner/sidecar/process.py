"""What the sidecar knows of the process that it runs in."""

import asyncio
import os
import signal
import socket
from collections.abc import Callable
from contextlib import AbstractContextManager

from msgspec import Struct

from provisioner.kube.config import Config, own_namespace, pod_namespace
from provisioner.sidecar.candidate import Candidate, candidate
from provisioner.sidecar.settings import Settings


class Process(Struct, frozen=True, kw_only=True):
    hostname: str
    pod_name: str = ""
    node_name: str = ""
    lease_namespace: str
    journal_namespace: str
    capacity_namespace: str
    candidate: Callable[[str], AbstractContextManager[Candidate]]  # Given the name of the Lease.
    stopping: asyncio.Event  # Set by a signal.
    listener: socket.socket | None = None  # Of the HTTP endpoint.


def this_process(settings: Settings, cluster: Config, listener: socket.socket | None) -> Process:
    """Reads the environment, and takes over the signals. Call it inside the running event loop."""
    stopping = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    return Process(
        hostname=socket.gethostname(),
        pod_name=os.environ.get("POD_NAME", ""),
        node_name=os.environ.get("NODE_NAME", ""),
        lease_namespace=settings.leader_election_namespace or pod_namespace(),
        journal_namespace=settings.leader_election_namespace or own_namespace(cluster.namespace or "default"),
        capacity_namespace=os.environ.get("NAMESPACE") or own_namespace(),
        candidate=candidate,
        stopping=stopping,
        listener=listener,
    )
