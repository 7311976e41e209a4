"""The address of a driver: what gRPC calls it, and why it cannot be reached."""

import os
import socket
import stat
from urllib.parse import quote

from provisioner.errors import UsageError

_LONGEST_SOCKET_PATH = 107


def _path_of(address: str) -> str:
    return address.removeprefix("unix://").removeprefix("unix:")


def _is_on_the_network(address: str) -> bool:
    _, colon, port = address.rpartition(":")
    return address.startswith("dns:") or ("/" not in address and bool(colon) and port.isdecimal())


def target_of(address: str) -> str:
    """A gRPC target for a path, a unix: URL or, as the Go sidecar allows, a host and port."""
    if _is_on_the_network(address):
        return address
    path = _path_of(address)
    if not path or "://" in path:
        raise UsageError(f"--csi-address={address!r} is not a socket. Give a path, or unix:///PATH.")
    if len(os.fsencode(path)) > _LONGEST_SOCKET_PATH:
        raise UsageError(
            f"--csi-address={address!r} is longer than the {_LONGEST_SOCKET_PATH} bytes that a socket's path may have."
        )
    if os.path.exists(path) and not stat.S_ISSOCK(os.stat(path).st_mode):
        raise UsageError(
            f"--csi-address={address!r} exists, but is not a socket. Give the path that the driver serves."
        )
    return f"unix:{quote(path)}"


def why_denied(address: str) -> str:
    """The cause and the remedy if the system does not let this process open the socket, and otherwise nothing."""
    if _is_on_the_network(address):
        return ""
    path = _path_of(address)
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(path)
        except PermissionError:
            return _explain_denial(path)
        except OSError:
            pass  # The driver has not started yet.
    return ""


def _explain_denial(path: str) -> str:
    # The folder comes first, because what lies in a folder that we may not enter cannot be seen.
    for place, needed in ((os.path.dirname(path), os.X_OK), (path, os.W_OK)):
        if os.path.exists(place) and not os.access(place, needed):
            return (
                f"user {os.getuid()} has no permission for {place}, which belongs to user {os.stat(place).st_uid}. "
                "Set this container's securityContext.runAsUser to the driver's user"
            )
    return (
        f"the system denies user {os.getuid()} access to it, as SELinux does when the driver is privileged. "
        "Give this container the same securityContext as the driver's"
    )
