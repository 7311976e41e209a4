"""Runs a program with a pod's credentials in place of a kubeconfig. This needs Linux and user namespaces."""

import secrets
import shutil
from collections.abc import Sequence

from provisioner.devcluster.plane import ControlPlane

# In a mount namespace of its own, /run is replaced by an empty one, so that nothing on the machine changes or shows.
_MOUNT_ACCOUNT = """
set -e
mount -t tmpfs tmpfs /var/run
mkdir -p /var/run/secrets/kubernetes.io
ln -s "$1" /var/run/secrets/kubernetes.io/serviceaccount
shift
exec "$@"
"""


class PodCredentials:
    """`folder` holds the files of a service account. A test may replace them, as the kubelet does."""

    def __init__(self, plane: ControlPlane, token: str, namespace: str) -> None:
        self.folder = plane.folder / f"account-{secrets.token_hex(3)}"
        self.folder.mkdir()
        (self.folder / "token").write_text(token)
        (self.folder / "namespace").write_text(namespace)
        shutil.copy(plane.authority.certificate, self.folder / "ca.crt")
        self.environment = {"KUBERNETES_SERVICE_HOST": "127.0.0.1", "KUBERNETES_SERVICE_PORT": str(plane.port)}

    def wrap(self, command: Sequence[str]) -> list[str]:
        """The command that runs `command` with these files in place, as the same process."""
        return ["unshare", "--map-root-user", "--mount", "sh", "-c", _MOUNT_ACCOUNT, "sh", str(self.folder), *command]
