"""python -m hack.e2e build, and then python -m hack.e2e test [PYTEST ARGUMENTS]. `make e2e` runs both."""

import argparse
import fcntl
import os
import shutil
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from provisioner.devcluster import programs
from provisioner.errors import UsageError

from . import OUTPUT, downloads, images, sandbox

# Each program that the harness runs, and the Debian package that has it.
PACKAGES = {
    "apt-get": "apt",
    "mmdebstrap": "mmdebstrap",
    "ip": "iproute2",
    "mount": "mount",
    "nsenter": "util-linux",
    "pivot_root": "util-linux",
    "setpriv": "util-linux",
    "unshare": "util-linux",
}
USE_KIND = "The same tests run on a kind cluster: see tests/e2e/conftest.py."


def check_machine() -> None:
    if os.geteuid() != 0:
        raise UsageError(f"Real kubelets need root, to make namespaces and cgroups. Run this with sudo. {USE_KIND}")
    missing = sorted({package for program, package in PACKAGES.items() if not shutil.which(program)})
    if missing:
        raise UsageError(f"A program is missing. On Debian, run: apt-get install {' '.join(missing)}\n{USE_KIND}")
    if "memory" not in sandbox.own_cgroups():
        raise UsageError(f"This harness needs cgroup v1, and this machine has only v2. {USE_KIND}")


@contextmanager
def run_folder() -> Iterator[None]:
    """build/e2e/run, which is empty at the start and gone at the end, and which one run at a time can have."""
    OUTPUT.mkdir(parents=True, exist_ok=True)
    with (OUTPUT / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"Another run is using {OUTPUT}. Wait for it, or use another checkout.") from None
        shutil.rmtree(OUTPUT / "run", ignore_errors=True)
        (OUTPUT / "run").mkdir(mode=0o700)
        try:
            yield
        finally:
            signal.pthread_sigmask(signal.SIG_BLOCK, sandbox.ENDING_SIGNALS)
            shutil.rmtree(OUTPUT / "run")


def fetch_programs() -> None:
    """The cluster's sandbox has no network, so what it runs must be in the cache before."""
    downloads.node_root()
    programs.kubectl()
    if not (programs.control_plane() / "kubelet").exists():
        raise UsageError(f"{programs.control_plane()} has no kubelet. Add it, or unset KUBE_BIN.")


def test(pytest_arguments: Sequence[str]) -> int:
    if not images.STORE.exists():
        raise UsageError("The images are not built. Run `python -m hack.e2e build` first.")
    print(f"Starting three nodes. The logs are in {OUTPUT / 'logs'}.", flush=True)
    with sandbox.sandbox("csi-e2e", [sys.executable, "-m", "hack.e2e.cluster", *pytest_arguments]) as cluster:
        return cluster.wait()


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m hack.e2e", description="Test the image under real kubelets.")
    parser.add_argument("step", choices=["build", "test"], help="download and build the images, or run the tests")
    parser.add_argument("pytest_arguments", nargs=argparse.REMAINDER, help="passed to pytest")
    arguments = parser.parse_args()
    for number in sandbox.ENDING_SIGNALS:
        signal.signal(number, signal.default_int_handler)
    try:
        check_machine()
        with run_folder():
            fetch_programs()
            if arguments.step == "test":
                return test(arguments.pytest_arguments)
            images.build()
            return 0
    except (UsageError, OSError) as error:
        print(f"hack.e2e: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("\nInterrupted. Every process, mount and cgroup of this run is gone.", file=sys.stderr)
        return 130


if __name__ == "__main__":
    sys.exit(main())
