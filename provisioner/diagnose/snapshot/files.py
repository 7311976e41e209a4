"""Reads the files, folders and standard input that -f names."""

import os
import sys
from collections.abc import Iterator, Sequence
from mmap import ACCESS_READ, mmap
from typing import BinaryIO

from provisioner.diagnose.snapshot.documents import Found, objects_in
from provisioner.diagnose.snapshot.yamltree import Broken
from provisioner.errors import UsageError

MAX_BYTES = 1 << 30
SUFFIXES = (".yaml", ".yml", ".json")


def read_files(names: Sequence[str]) -> list[Found]:
    found: list[Found] = []
    for path in dict.fromkeys(path for name in names for path in _paths(name)):
        shown = "standard input" if path == "-" else path
        try:
            if path == "-":
                if not (piped := objects_in(_bounded(sys.stdin.buffer, shown))):
                    raise UsageError("There is no Kubernetes object in standard input. Check the command before the |.")
                found += piped
            else:
                with open(path, "rb") as stream:
                    found += objects_in(_mapped(stream) or _bounded(stream, shown))
        except OSError as error:
            raise UsageError(f"Cannot read {shown}: {error.strerror}.") from None
        except Broken as error:
            raise UsageError(f"{shown}, line {error.line}: {error}.") from None
    if not found:
        given = ", ".join("standard input" if name == "-" else name for name in names)
        raise UsageError(
            f"There is no Kubernetes object in {given}. Give manifests, or `kubectl get -o yaml`'s output."
        )
    return found


def _paths(name: str) -> Iterator[str]:
    if name == "-" or not os.path.isdir(name):
        yield name
        return

    def refuse(error: OSError) -> None:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}.")

    for folder, folders, files in os.walk(name, onerror=refuse):
        folders[:] = sorted(inner for inner in folders if not inner.startswith("."))
        for file in sorted(files):
            if file.lower().endswith(SUFFIXES) and not file.startswith("."):
                yield os.path.join(folder, file)


def _mapped(stream: BinaryIO) -> mmap | None:
    """Spares a large snapshot a copy. None for what cannot be mapped, such as a pipe or an empty file."""
    try:
        content = mmap(stream.fileno(), 0, access=ACCESS_READ)
    except (OSError, ValueError):
        return None
    return content if len(content) <= MAX_BYTES else None


def _bounded(stream: BinaryIO, shown: str) -> bytes:
    if os.fstat(stream.fileno()).st_size <= MAX_BYTES and len(data := stream.read(MAX_BYTES + 1)) <= MAX_BYTES:
        return data
    raise UsageError(f"{shown} is larger than the limit of {MAX_BYTES >> 30} GiB. Split it, and repeat -f.")
