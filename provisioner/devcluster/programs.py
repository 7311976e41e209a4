"""Finds etcd, the Kubernetes servers and kustomize: in $KUBE_BIN, or as conda-forge's builds, fetched once per user."""

import asyncio
import fcntl
import os
import platform
import shutil
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from provisioner.errors import UsageError


@dataclass(frozen=True)
class Bundle:
    """Programs that are fetched together. A change of `specs` needs a new `name`, which is the folder in the cache."""

    name: str
    specs: tuple[str, ...]
    programs: tuple[str, ...]


CHANNEL = "conda-forge"
KUBE_VERSION = os.environ.get("KUBE_VERSION") or "1.34"
CONTROL_PLANE = Bundle(
    f"kubernetes-{KUBE_VERSION}",
    (f"kubernetes-server {KUBE_VERSION}.*", "etcd"),
    ("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler"),
)
KUSTOMIZE = Bundle("kustomize-5", ("kustomize 5.*",), ("kustomize",))
KUBECTL = Bundle("kubectl-1.34", ("kubernetes-client 1.34.*",), ("kubectl",))


def kubernetes_is_before(minor: int) -> bool:
    return KUBE_VERSION in {f"1.{earlier}" for earlier in range(minor)}


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")


def control_plane() -> Path:
    """The folder that holds etcd and the three Kubernetes servers."""
    if not (given := os.environ.get("KUBE_BIN")):
        return _cached(CONTROL_PLANE)
    if missing := _missing(CONTROL_PLANE, Path(given)):
        raise UsageError(
            f"KUBE_BIN is {given}, which has no executable {', '.join(missing)}. "
            "Add them, or unset KUBE_BIN to use conda-forge's builds."
        )
    return Path(given).resolve()


def kustomize() -> Path:
    return _given_or_cached(KUSTOMIZE) / "kustomize"


def kubectl() -> Path:
    return _given_or_cached(KUBECTL) / "kubectl"


def _given_or_cached(bundle: Bundle) -> Path:
    given = os.environ.get("KUBE_BIN")
    return Path(given) if given and not _missing(bundle, Path(given)) else _cached(bundle)


def _missing(bundle: Bundle, folder: Path) -> list[str]:
    return [program for program in bundle.programs if not os.access(folder / program, os.X_OK)]


def _cached(bundle: Bundle) -> Path:
    prefix = cache_home() / "csi-provisioner" / bundle.name
    if _missing(bundle, prefix / "bin"):
        print(f"Fetching {', '.join(bundle.programs)} from conda-forge into {prefix}, once.", file=sys.stderr)
        try:
            _fetch(bundle, prefix)
        except OSError as error:
            raise UsageError(
                f"Cannot write to {prefix.parent}: {error}. Set XDG_CACHE_HOME to another folder."
            ) from None
    return prefix / "bin"


def _fetch(bundle: Bundle, prefix: Path) -> None:
    """Install aside and rename, so that an interrupted or concurrent fetch never leaves half a bundle in the cache."""
    prefix.parent.mkdir(parents=True, exist_ok=True)
    scratch = prefix.parent / "fetching"
    with ExitStack() as stack:
        lock = os.open(prefix.parent, os.O_RDONLY)
        stack.callback(os.close, lock)
        fcntl.flock(lock, fcntl.LOCK_EX)
        # Before as well as after: downloads go on writing there until an interrupted process has ended.
        shutil.rmtree(scratch, ignore_errors=True)
        stack.callback(shutil.rmtree, scratch, ignore_errors=True)
        if _missing(bundle, prefix / "bin"):
            scratch.mkdir()
            asyncio.run(_install(bundle, scratch))
            if prefix.exists():
                prefix.rename(scratch / "damaged")
            (scratch / "prefix").rename(prefix)


async def _install(bundle: Bundle, scratch: Path) -> None:
    remedy = f"put {', '.join(bundle.programs)} in a folder and set KUBE_BIN to it"
    try:
        import rattler
        from rattler.exceptions import SolverError
    except ImportError:
        raise UsageError(f"Fetching needs the package py-rattler. Install it, or {remedy}.") from None

    try:
        records = await rattler.solve(
            [CHANNEL],
            bundle.specs,
            gateway=rattler.Gateway(cache_dir=scratch / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(records, scratch / "prefix", cache_dir=scratch / "packages")
    except SolverError:
        raise UsageError(
            f"conda-forge has no build of {' and '.join(bundle.specs)} for {platform.system()} on "
            f"{platform.machine()}. Instead, {remedy}."
        ) from None
    except Exception as error:  # rattler's errors share no base class
        raise UsageError(f"Cannot fetch from conda-forge: {error}\nCheck the network, or {remedy}.") from None
