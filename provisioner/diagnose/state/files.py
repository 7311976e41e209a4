"""Opens the files, folders, archives and standard input that -f names. Nothing is written to disk."""

import gzip
import io
import mmap
import os
import sys
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import chain
from typing import IO, NamedTuple

from provisioner.diagnose.state.bundles import has_logs, may_hold_objects, without_logs
from provisioner.diagnose.state.documents import Content
from provisioner.errors import UsageError

MAX_BYTES = 1 << 30
MAX_UNPACKED_BYTES = 4 << 30
MAX_ARCHIVED_FILES = 200_000
SUFFIXES = (".yaml", ".yml", ".json")
ARCHIVE_SUFFIXES = (".tar.gz", ".tgz", ".tar")
STANDARD_INPUT = "standard input"
_PIECE_BYTES = 1 << 20
_GZIP_MAGIC = b"\x1f\x8b"
_TAR_MAGIC = b"ustar"
_TAR_MAGIC_AT = 257
_OTHER_ARCHIVES = {b"PK\x03\x04": "zip", b"\xfd7zXZ": "xz", b"\x28\xb5\x2f\xfd": "zstd", b"BZh9": "bzip2"}
_UNPACK_IT = "Unpack it, and give the folder with -f"


class File(NamedTuple):
    name: str  # For messages. An archive's files are named as if the archive were a folder.
    content: Content
    is_named: bool  # Whether -f names this very file, and not a folder or archive that holds it.


def files_named(names: Sequence[str]) -> Iterator[File]:
    """One at a time, so that a bundle takes no more memory than its largest file of objects."""
    for name in dict.fromkeys(names):
        if name != "-" and os.path.isdir(name):
            yield from _files_in_folder(name)
        else:
            shown = STANDARD_INPUT if name == "-" else name
            with _refusing_errors(shown), nullcontext(sys.stdin.buffer) if name == "-" else open(name, "rb") as stream:
                yield from _files_in_stream(stream, shown)


@contextmanager
def _refusing_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError) as error:
        cause = str(error)[:200].lower()
        raise UsageError(f"The archive {name} is damaged or cut short: {cause}. Get a new copy of it.") from None
    except OSError as error:
        raise UsageError(f"Cannot read {name}: {error.strerror}.") from None


def _is_wanted(path: str) -> bool:
    """Hidden files are an editor's, a version control system's, or the `._` twins that macOS puts into archives."""
    hidden = any(part.startswith(".") and part.strip(".") for part in path.split("/"))
    return path.lower().endswith(SUFFIXES) and not hidden


def _files_in_folder(top: str) -> Iterator[File]:
    def refuse(error: OSError) -> None:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}.")

    for folder, folders, names in os.walk(top, onerror=refuse):
        folders[:] = sorted(inner for inner in folders if not inner.startswith("."))
        for name in filter(_is_wanted, sorted(names)):
            path = os.path.join(folder, name)
            with _refusing_errors(path), open(path, "rb") as stream:
                size = os.fstat(stream.fileno()).st_size
                yield from _inner_file(stream, path, size, on_disk=True)


def _files_in_stream(stream: IO[bytes], name: str) -> Iterator[File]:
    size = os.fstat(stream.fileno()).st_size
    whole = _Rewound(stream, name)
    if whole.head.startswith(_GZIP_MAGIC):
        whole, size = _Rewound(gzip.GzipFile(fileobj=whole), name), 0
    for magic, form in _OTHER_ARCHIVES.items():
        if whole.head.startswith(magic):
            raise UsageError(f"{name} is packed with {form}, and only tar and gzip are read. {_UNPACK_IT}.")
    if whole.head.startswith(_TAR_MAGIC, _TAR_MAGIC_AT):
        yield from _files_in_archive(whole, name)
    else:
        yield File(name, _mapped(stream, name, size) or _content(_pieces(whole), name, size), is_named=True)


def _files_in_archive(stream: "_Rewound", name: str) -> Iterator[File]:
    """An entry's header gives its size, so a limit is met before the entry is unpacked."""
    unpacked = 0
    with tarfile.open(fileobj=stream, mode="r|") as archive:
        for count, entry in enumerate(archive, 1):
            unpacked += entry.size
            if count > MAX_ARCHIVED_FILES:
                raise UsageError(f"{name} holds more than the limit of {MAX_ARCHIVED_FILES:,} files. {_UNPACK_IT}.")
            if unpacked > MAX_UNPACKED_BYTES:
                raise _unpacks_to_too_much(name)
            if entry.isfile() and _is_wanted(entry.name) and (member := archive.extractfile(entry)):
                yield from _inner_file(member, f"{name}/{entry.name.removeprefix('./')}", entry.size)
        # tarfile takes a damaged or missing header for the end. The true end is zeros, and then gzip's checksum.
        assert archive.fileobj is not None
        is_zeros = [not piece.strip(b"\0") for piece in iter(partial(archive.fileobj.read, _PIECE_BYTES), b"")]
        if not (is_zeros and all(is_zeros)):
            raise tarfile.ReadError("its list of files breaks off")


def _unpacks_to_too_much(name: str) -> UsageError:
    return UsageError(
        f"{name} holds more than the limit of {MAX_UNPACKED_BYTES >> 30} GiB. Give a folder with -f, in which logs "
        "are not opened: unpack an archive, or give `kubectl cluster-info dump` an --output-directory."
    )


def _inner_file(stream: IO[bytes], name: str, size: int, on_disk: bool = False) -> Iterator[File]:
    pieces = _pieces(stream)
    head = next(pieces, b"")
    if len(head) == size or may_hold_objects(head):
        mapped = _mapped(stream, name, size) if on_disk else None
        yield File(name, mapped or _content(chain([head], pieces), name, size), is_named=False)


def _mapped(stream: IO[bytes], name: str, size: int) -> mmap.mmap | None:
    """A large JSON file as it lies on the disk. None for any other, and for one with logs in it."""
    if not (name.lower().endswith(".json") and _PIECE_BYTES < size <= MAX_BYTES):
        return None
    mapped = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    return None if has_logs(mapped) else mapped


def _pieces(stream: "IO[bytes] | _Rewound") -> Iterator[bytes]:
    """A pipe has no size, and one read of the whole limit would reserve that much memory."""
    return iter(partial(stream.read, _PIECE_BYTES), b"")


def _content(pieces: Iterator[bytes], name: str, size: int) -> bytearray:
    """`size` is 0 if it is not known. Logs do not count towards the limit, but a file with a suffix has none."""
    content = bytearray()
    is_too_large = size > MAX_BYTES and name.lower().endswith(SUFFIXES)
    for piece in without_logs(pieces):
        content += piece
        if is_too_large or len(content) > MAX_BYTES:
            raise UsageError(f"{name} is larger than the limit of {MAX_BYTES >> 30} GiB. Split it, and repeat -f.")
    return content


class _Rewound(io.RawIOBase):
    """A stream of which the start has been seen and is read again. It may be a pipe, which cannot seek."""

    def __init__(self, stream: IO[bytes] | gzip.GzipFile, name: str) -> None:
        self.head = stream.read(tarfile.BLOCKSIZE)
        self._again = io.BytesIO(self.head)
        self._stream = stream
        self._name = name
        self._count = 0

    def read(self, size: int = -1) -> bytes:
        start = self._again.read(size)
        piece = start + self._stream.read(size - len(start))
        self._count += len(piece)
        if self._count > MAX_UNPACKED_BYTES:
            raise _unpacks_to_too_much(self._name)
        return piece
