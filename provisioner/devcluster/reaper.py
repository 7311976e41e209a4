"""Run as a script that leads a process group. When standard input closes, it kills the group and removes a folder.

The kernel closes that pipe however its owner ends, which makes this work after SIGKILL too, and on every Unix.
It runs without site-packages, so that nothing in the environment can keep it from starting.
"""

import os
import shutil
import signal
import sys
import time


def main(folder: str) -> None:
    # A group that loses its parent while one member is stopped is sent SIGHUP.
    for ignored in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(ignored, signal.SIG_IGN)
    sys.stdin.buffer.read()
    group = os.getpid()
    if os.fork():
        os.wait()  # While the leader lives, its number cannot come to mean another group.
        return
    os.setsid()
    os.killpg(group, signal.SIGKILL)
    for _ in range(50):  # A process that is being killed may still add a file.
        shutil.rmtree(folder, ignore_errors=True)
        if not os.path.exists(folder):
            return
        time.sleep(0.1)


if __name__ == "__main__":
    main(sys.argv[1])
