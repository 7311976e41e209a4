"""A CSI driver that needs no storage system: its disks are entries in memory or in a file."""

from ..spec import GIB, Status
from .config import CAPABILITIES, Config, Fault
from .driver import MockDriver
from .store import Disk, Snapshot

__all__ = ["CAPABILITIES", "GIB", "Config", "Disk", "Fault", "MockDriver", "Snapshot", "Status"]
