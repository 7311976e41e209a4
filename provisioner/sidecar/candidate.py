"""The name under which this process stands for election."""

import hashlib
import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple


class Candidate(NamedTuple):
    """Only a process that has replaced another, in the same pod, has the same `instance` as that one had."""

    identity: str
    instance: str


@contextmanager
def candidate(lease: str) -> Iterator[Candidate]:
    """Keep it open for as long as the process may lead.

    The identity is the pod's name. A host name that other pods may share gets a suffix, because a Go sidecar takes
    any Lease that is held under its own host name at once.
    """
    with socket.socket(socket.AF_UNIX) as lock:
        instance = _lock_instance(lock, lease) or secrets.token_hex(6)
        yield Candidate(_pod_name() or f"{socket.gethostname()}_{instance}", instance)


def _lock_instance(lock: socket.socket, lease: str) -> str | None:
    """A name for this pod's network namespace, unless a live process there has it already.

    Linux frees an abstract socket's address only when its owner has ended. So whoever binds it knows that the last
    process with this instance is dead, and need not wait for that one's Lease to expire.
    """
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        network = os.readlink("/proc/self/ns/net")
        instance = hashlib.sha256(f"{boot} {network} {lease}".encode()).hexdigest()[:12]
        lock.bind(f"\0csi-provisioner/{instance}")
    except OSError:
        return None
    return instance


def _pod_name() -> str:
    if name := os.environ.get("POD_NAME"):
        return name
    return socket.gethostname() if "KUBERNETES_SERVICE_HOST" in os.environ and not _on_the_hosts_network() else ""


def _on_the_hosts_network() -> bool:
    """Such a pod has its node's host name. The kubelet says so at the top of its hosts file."""
    try:
        return b"(host network)" in Path("/etc/hosts").read_bytes()
    except OSError:
        return True
