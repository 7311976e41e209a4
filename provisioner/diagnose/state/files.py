"""Opens the files, folders, archives and standard input that -f names. Nothing is written to disk."""

import bz2
import codecs
import gzip
import io
import lzma
import mmap
import os
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import chain
from typing import IO, Any, NamedTuple

from provisioner.diagnose.state.bundles import has_logs, is_dump, may_hold_objects, starts_as_dump, without_logs
from provisioner.diagnose.state.documents import Content
from provisioner.diagnose.state.pages import Buffer
from provisioner.errors import UsageError
from provisioner.textfiles import decoded

MAX_BYTES = 1 << 30
MAX_UNPACKED_BYTES = 4 << 30
MAX_ARCHIVED_FILES = 200_000
SUFFIXES = (".yaml", ".yml", ".json")
ARCHIVE_SUFFIXES = (".tar", ".tgz", ".zip", ".tar.gz", ".tar.xz", ".tar.bz2", *(f"{one}.gz" for one in SUFFIXES))
STANDARD_INPUT = "standard input"
_PIECE_BYTES = 1 << 20
_SMALL_PIECE_BYTES = 1 << 16  # What a pipe holds, so that its writer goes on while we work.
_UNPACKERS: dict[bytes, Callable[[Any], Any]] = {b"\x1f\x8b": gzip.open, b"\xfd7zXZ": lzma.open, b"BZh": bz2.open}
_ZIP_MAGIC = b"PK\x03\x04"
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_UTF_16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_TAR_MAGIC = b"ustar"
_TAR_MAGIC_AT = 257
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
    except (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, lzma.LZMAError, zlib.error, EOFError) as error:
        cause = str(error)[:200].lower()
        raise UsageError(f"The archive {name} is damaged or cut short: {cause}. Get a new copy of it.") from None
    except OSError as error:
        raise UsageError(f"Cannot read {name}: {error.strerror or error}.") from None


def _is_hidden(path: str) -> bool:
    """Such files are an editor's, or the `._` twins that macOS puts into archives."""
    return os.path.basename(path).startswith(".")


def _is_wanted(path: str) -> bool:
    """People also save a dump as .txt, and sosreport names a file after the command that printed it."""
    return os.path.splitext(path)[1].lower() in (*SUFFIXES, ".txt", "") and not _is_hidden(path)


def _files_in_folder(top: str) -> Iterator[File]:
    def refuse(error: OSError) -> None:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}.")

    for folder, folders, names in os.walk(top, onerror=refuse):
        folders[:] = sorted(inner for inner in folders if not inner.startswith("."))
        for path in (os.path.join(folder, name) for name in sorted(names) if not _is_hidden(name)):
            is_archive = path.lower().endswith(ARCHIVE_SUFFIXES)
            if not (path.lower().endswith(SUFFIXES) or ((is_archive or _is_wanted(path)) and os.path.isfile(path))):
                continue
            with _refusing_errors(path), open(path, "rb") as stream:
                if is_archive:  # It may as well be a Helm chart, whose templates nobody means to apply as they are.
                    dumps = (file for file in _files_in_stream(stream, path) if is_dump(file.content))
                    yield from (file._replace(is_named=False) for file in dumps)
                else:
                    yield from _inner_file(stream, path, os.fstat(stream.fileno()).st_size, on_disk=True)


def _files_in_stream(stream: IO[bytes], name: str) -> Iterator[File]:
    # Another program may have read the start of standard input, and then the file on the disk is not what is meant.
    size = os.fstat(stream.fileno()).st_size if stream.seekable() and not stream.tell() else 0
    whole = _Rewound(stream, name)
    for magic, unpack in _UNPACKERS.items():
        if whole.head.startswith(magic):
            whole, size = _Rewound(unpack(whole), name), 0
    if whole.head.startswith(_ZIP_MAGIC) and size:
        yield from _files_in_zip(stream, name)
    elif whole.head.startswith((_ZIP_MAGIC, _ZSTD_MAGIC)):
        raise UsageError(
            f"{name} is packed with zstd, or is a zip archive that is piped or packed again. {_UNPACK_IT}."
        )
    elif whole.head.startswith(_TAR_MAGIC, _TAR_MAGIC_AT):
        yield from _files_in_archive(whole, name)
    else:
        yield File(
            name, _mapped(stream, size) or _content(_pieces(whole, _SMALL_PIECE_BYTES), name, size), is_named=True
        )


def _files_in_zip(stream: IO[bytes], name: str) -> Iterator[File]:
    """zipfile reads no more of an entry than the size that the archive's index gives."""
    try:
        with zipfile.ZipFile(stream) as archive:
            entries = archive.infolist()
            _check_limits(name, len(entries), sum(entry.file_size for entry in entries))
            for entry in entries:
                if _is_wanted(entry.filename) and not entry.is_dir():
                    with archive.open(entry) as member:
                        yield from _inner_file(member, f"{name}/{entry.filename}", entry.file_size)
    except RuntimeError:
        raise UsageError(f"{name} has a password, or is packed in a way that is not read. {_UNPACK_IT}.") from None


def _check_limits(name: str, files: int, unpacked_bytes: int) -> None:
    if files > MAX_ARCHIVED_FILES:
        raise UsageError(f"{name} holds more than the limit of {MAX_ARCHIVED_FILES:,} files. {_UNPACK_IT}.")
    if unpacked_bytes > MAX_UNPACKED_BYTES:
        raise _unpacks_to_too_much(name)


def _files_in_archive(stream: "_Rewound", name: str) -> Iterator[File]:
    """An entry's header gives its size, so a limit is met before the entry is unpacked."""
    unpacked = 0
    with tarfile.open(fileobj=stream, mode="r|") as archive:
        for count, entry in enumerate(archive, 1):
            unpacked += entry.size
            _check_limits(name, count, unpacked)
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
    if not (name.lower().endswith(SUFFIXES) or starts_as_dump(head)):
        return
    if len(head) == size or may_hold_objects(head):
        mapped = _mapped(stream, size) if on_disk else None
        yield File(name, mapped or _content(chain([head], pieces), name, size), is_named=False)


def _mapped(stream: IO[bytes], size: int) -> mmap.mmap | None:
    """A large file as it lies on the disk. None for any other, and for one in UTF-16 or with logs in it."""
    if not _PIECE_BYTES < size <= MAX_BYTES:
        return None
    mapped = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
    return None if mapped[:2] in _UTF_16_MARKS or has_logs(mapped) else mapped


def _pieces(stream: "IO[bytes] | _Rewound", size: int = _PIECE_BYTES) -> Iterator[bytes]:
    """A pipe has no size, and one read of the whole limit would reserve that much memory."""
    return iter(partial(stream.read, size), b"")


def _content(pieces: Iterator[bytes], name: str, size: int) -> Content:
    """`size` is 0 if it is not known."""
    pieces = _within_limit(filter(None, without_logs(map(str.encode, decoded(pieces)))), name, size)
    if sys.platform != "linux":  # On macOS, a mapping cannot grow.
        return b"".join(pieces)
    content = Buffer(-1, 1, mmap.MAP_PRIVATE)
    for piece in pieces:
        content.resize(content.tell() + len(piece))
        content.write(piece)
    return content if content.tell() > _PIECE_BYTES else content[: content.tell()]


def _within_limit(pieces: Iterator[bytes], name: str, size: int) -> Iterator[bytes]:
    """Logs do not count towards the limit, but a file with a suffix has none."""
    is_too_large = size > MAX_BYTES and name.lower().endswith(SUFFIXES)
    count = 0
    for piece in pieces:
        count += len(piece)
        if is_too_large or count > MAX_BYTES:
            raise UsageError(f"{name} is larger than the limit of {MAX_BYTES >> 30} GiB. Split it, and repeat -f.")
        yield piece


class _Rewound(io.RawIOBase):
    """A stream of which the start has been seen and is read again. It may be a pipe, which cannot seek."""

    def __init__(self, stream: IO[bytes], name: str) -> None:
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
