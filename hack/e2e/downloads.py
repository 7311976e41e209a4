"""Everything that needs the network. Each result is cached under a name that changes when its recipe does."""

import hashlib
import platform
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Callable, Sequence
from pathlib import Path

from provisioner.devcluster import programs
from provisioner.errors import UsageError

from . import CHECKOUT, OUTPUT, sandbox

# This release of Debian has the Python of the Containerfile's own base image, and glibc 2.41.
SUITE = "trixie"
PYTHON = "3.13"
GLIBC_MINORS = range(17, 42)
NODE_PACKAGES = "containerd,runc,containernetworking-plugins,buildah,netavark,iproute2,busybox-static,mount,procps"
BASE_PACKAGES = "python3,python3-pip,python3-venv,python-is-python3,ca-certificates,netbase,tzdata"


def node_root() -> Path:
    return _debian("node", NODE_PACKAGES)


def base_root() -> Path:
    """What stands in for python:3.13-slim, which only a registry has."""
    return _debian("base", BASE_PACKAGES)


def wheels() -> Path:
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
    requirements = [*project["project"]["dependencies"], *project["build-system"]["requires"]]
    constraints = CHECKOUT / "constraints.txt"
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in GLIBC_MINORS)]

    def command(target: Path) -> list[str]:
        return [
            *(sys.executable, "-m", "pip", "download", f"--dest={target}", f"--constraint={constraints}"),
            *(f"--python-version={PYTHON}", "--only-binary=:all:"),
            *(f"--platform={tag}_{platform.machine()}" for tag in tags),
            *requirements,
        ]

    return _cached("wheels", [PYTHON, *requirements, constraints.read_text()], command)


def _debian(name: str, packages: str) -> Path:
    def command(target: Path) -> list[str]:
        return [
            *("mmdebstrap", "--mode=root", "--variant=minbase", f"--include={packages}"),
            *(f"--aptopt={option}" for option in _apt_options()),
            # Like the real base image, it has no bytecode.
            '--customize-hook=find "$1/usr" -name __pycache__ -prune -exec rm -r {} +',
            *(SUITE, str(target), _debian_mirror()),
        ]

    return _cached(name, [SUITE, packages], command)


def _debian_mirror() -> str:
    query = ["apt-get", "indextargets", "--format=$(REPO_URI)", "Label: Debian"]
    mirrors = subprocess.check_output(query, text=True).split()
    if not mirrors:
        raise UsageError("This machine's apt sources list no mirror of Debian. Add one, and run `apt-get update`.")
    return mirrors[0]


def _apt_options() -> list[str]:
    """How this machine's apt reaches its mirror. mmdebstrap does not read that by itself."""
    options = subprocess.check_output(["apt-config", "dump"], text=True).splitlines()
    return [option for option in options if option.startswith(("Acquire::http", "Acquire::Check-"))]


def _cached(name: str, recipe: Sequence[str], command: Callable[[Path], list[str]]) -> Path:
    digest = hashlib.sha256("\n".join(recipe).encode()).hexdigest()[:8]
    folder = programs.cache_home() / "csi-provisioner/e2e" / f"{name}-{digest}"
    if not folder.exists():
        print(f"Downloading into {folder}, once.", flush=True)
        partial = folder.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        sandbox.run(name, command(partial), OUTPUT / f"download-{name}.log", network=sandbox.CURRENT_NETWORK)
        partial.rename(folder)
    return folder
