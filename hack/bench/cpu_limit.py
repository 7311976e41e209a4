"""A container's CPU limit, enforced as the kubelet enforces it: by a quota on a cgroup."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hack.bench import BenchError

_PERIOD_MICROSECONDS = 100_000


@contextmanager
def cpu_limit(millicores: int) -> Iterator[list[str]]:
    """Yields the words to put before a command. Every process that they start must have ended before the block does."""
    own = re.search(r"^\d+:(?:\S+,)?cpu(?:,\S+?)?:/(.*)$", Path("/proc/self/cgroup").read_text(), re.MULTILINE)
    if own is None:
        raise BenchError("A CPU limit needs the cpu controller of cgroup v1, which this machine lacks.")
    cgroup = Path("/sys/fs/cgroup/cpu", own[1], f"csi-bench-{os.getpid()}")
    try:
        cgroup.mkdir()
    except OSError as error:
        raise BenchError(f"A CPU limit needs a cgroup, so run this scenario as root. {error}") from None
    try:
        (cgroup / "cpu.cfs_period_us").write_text(str(_PERIOD_MICROSECONDS))
        (cgroup / "cpu.cfs_quota_us").write_text(str(_PERIOD_MICROSECONDS * millicores // 1000))
        yield ["sh", "-c", 'echo $$ > "$0" && exec "$@"', str(cgroup / "cgroup.procs")]
    finally:
        cgroup.rmdir()
