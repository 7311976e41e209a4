"""What a move needs beside the control plane: someone to take snapshots, and someone to call pods ready."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from provisioner.devcluster import objects
from provisioner.devcluster.client import ClusterClient, RequestFailed, identity
from provisioner.devcluster.plane import ControlPlane
from provisioner.devcluster.processes import Child, Workspace, python_command

_GROUP = "snapshot.storage.k8s.io/v1"
_KINDS = {"VolumeSnapshot", "VolumeSnapshotContent", "VolumeSnapshotClass"}
_READY = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}


def start_snapshotter(
    cluster: ControlPlane, workspace: Workspace, socket: Path, env: Mapping[str, str] | None = None
) -> Child:
    """Returns once the snapshot kinds are served."""
    command = python_command("csi_provisioner_drivers.snapshotter:main")
    flags = [f"--endpoint=unix://{socket}", f"--kubeconfig={cluster.kubeconfig()}"]
    return workspace.child("snapshotter", command + flags, env, lambda: cluster.api.served(_GROUP) >= _KINDS).start()


def snapshot_class(name: str, driver: str = objects.DRIVER, policy: str = "Delete") -> objects.Object:
    return objects.named("VolumeSnapshotClass", name, driver=driver, deletionPolicy=policy)


@contextmanager
def pods_become_ready(api: ClusterClient) -> Iterator[None]:
    """Meanwhile, each pod that has a node is called ready. It runs nothing, and mounts nothing."""
    ended = threading.Event()

    def keep_looking() -> None:
        while not ended.wait(0.2):
            with suppress(RequestFailed):  # The pod has gone.
                for pod in api.list("Pod", fields="status.phase=Pending,spec.nodeName!="):
                    kind, name, namespace = identity(pod)
                    change = {"metadata": {"uid": pod["metadata"]["uid"]}, "status": _READY}
                    api.patch(kind, name, change, namespace, subresource="status")

    thread = threading.Thread(target=keep_looking)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
