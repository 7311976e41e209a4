"""Reads the files, folders and standard input that -f names."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import BinaryIO

from provisioner.diagnose.state.documents import objects_in
from provisioner.diagnose.state.trees import Found
from provisioner.errors import UsageError
from provisioner.textfiles import FileError, text_of

MAX_BYTES = 1 << 30
_PIECE_BYTES = 1 << 20
SUFFIXES = (".yaml", ".yml", ".json")


def read_files(names: Sequence[str]) -> list[Found]:
    found: list[Found] = []
    for path in dict.fromkeys(path for name in names for path in _paths(name)):
        found += _read_file(path)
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


def _read_file(path: str) -> list[Found]:
    shown = "standard input" if path == "-" else path
    try:
        with nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as stream:
            found = objects_in(text_of(_read_within_limit(stream, shown)))
    except OSError as error:
        raise UsageError(f"Cannot read {shown}: {error.strerror}.") from None
    except FileError as error:
        raise UsageError(f"{shown}, line {error.line}: {error}.") from None
    if path == "-" and not found:
        raise UsageError("There is no Kubernetes object in standard input. Check the command before the |.")
    return found


def _read_within_limit(stream: BinaryIO, shown: str) -> bytearray:
    """A pipe has no size, and one read of the whole limit would reserve that much memory."""
    content = bytearray()
    file_size = os.fstat(stream.fileno()).st_size
    while max(file_size, len(content)) <= MAX_BYTES:
        piece = stream.read(_PIECE_BYTES)
        if not piece:
            return content
        content += piece
    raise UsageError(f"{shown} is larger than the limit of {MAX_BYTES >> 30} GiB. Split it, and repeat -f.")
