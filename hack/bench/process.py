"""What a program costs, as the kernel counts it. Its children count too, so a command may be a wrapper."""

import asyncio
import re
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

import psutil

from provisioner.devcluster.processes import Child

_STEP = 0.2
_LONGEST_WAIT = 60


class Process:
    def __init__(self, child: Child) -> None:
        self.child = child
        self._root = psutil.Process(child.pid)

    def _family(self) -> list[psutil.Process]:
        return [self._root, *self._root.children(recursive=True)]

    def cpu(self) -> float:
        """Seconds of user and system time, in all threads."""
        return sum(times.user + times.system for times in (member.cpu_times() for member in self._family()))

    def memory(self) -> float:
        """Resident MiB."""
        return self._status("VmRSS")

    def peak_memory(self) -> float:
        return self._status("VmHWM")

    def _status(self, field: str) -> float:
        texts = (Path(f"/proc/{member.pid}/status").read_text() for member in self._family())
        return sum(int(found) for text in texts for found in re.findall(rf"{field}:\s*(\d+) kB", text)) / 1024

    async def comes_to_rest(self, seconds: float = 1, share: float = 0.025) -> bool:
        """Waits until it has used less than this share of a core for this long. False if it has not in a minute."""
        readings: deque[float] = deque(maxlen=round(seconds / _STEP) + 1)
        deadline = time.monotonic() + _LONGEST_WAIT
        while time.monotonic() < deadline:
            readings.append(self.cpu())
            if len(readings) == readings.maxlen and readings[-1] - readings[0] < share * seconds:
                return True
            await asyncio.sleep(_STEP)
        return False

    def kill(self) -> None:
        with suppress(psutil.NoSuchProcess):
            for member in self._root.children(recursive=True):
                member.kill()
        self.child.kill()
