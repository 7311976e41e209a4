"""A CSI driver that needs no storage system: its disks are entries in memory or in a file.

`csi-mock-driver --help` has its flags and its classes' parameters.

In deploy/overlays/mock and per-node, each node keeps its files and state under
/var/lib/kubelet/plugins/mock.csi.example.com, which outlasts the overlay. In per-node, the process that deletes a
volume is on the node that has its files. In mock, nothing connects the controller to the nodes, as a storage system
would. So a deleted volume's files stay on their node, a regional volume is empty on its second node, and each
controller replica knows only the disks that it made. Where all nodes share a folder, put --state-file and --data-dir
in it to lift these limits, as tests/e2e/root-driver does.
"""

from ..spec import GIB, Status
from .config import CAPABILITIES, Config, Fault
from .driver import MockDriver
from .store import Disk, Snapshot

__all__ = ["CAPABILITIES", "GIB", "Config", "Disk", "Fault", "MockDriver", "Snapshot", "Status"]
