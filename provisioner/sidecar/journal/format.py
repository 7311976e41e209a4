"""The journal as it is stored: annotations on Leases. Pure. docs/sidecar.md describes the format."""

import base64
import hashlib
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from provisioner.kube.api.names import is_dns_label, is_dns_subdomain, is_label_value
from provisioner.kube.api.quantity import MAX_BYTES
from provisioner.sharing import shared, with_shared_fields
from provisioner.topology.requirement import Requirement
from provisioner.topology.segments import Segment, shared_segment
from provisioner.volumes.volume_request import Stored, VolumeRequest

VERSION = 1
JOURNAL_LABEL = "csi-provisioner/journal"
DRIVER_LABEL = "csi-provisioner/driver"
NODE_LABEL = "csi-provisioner/node"
ENTRY = "csi-provisioner/entry."
TABLE = "csi-provisioner/table."
WRITER = "csi-provisioner/writer"
PAGE_UID = "csi-provisioner/page-uid"
CHUNK_BYTES = 100_000
_INLINE_PAIRS = 12
_ACCESS_MODES = range(256)
_MAX_TABLE_BYTES = 8 << 20  # Room for a segment of four keys for each of 15,000 nodes.


class Unreadable(Exception):
    """Why an entry cannot be read."""


class Record(Struct, frozen=True, gc=False):
    """What is stored of an entry."""

    request: VolumeRequest
    requirement: Requirement | None
    created: float  # Unix time.
    term: int | None = None  # The writer's leaseTransitions, if it was an elected leader.
    claim_gone: bool = False  # The claim was seen to go, or to get another disk, without ever having had this one.
    marked: bool = False  # A PV may have been written for the disk.
    keep: bool = False  # There was a reason to keep the disk, which a later run might not find again.
    volumes_version: str = ""  # A resourceVersion of the PVs, up to which the claim had never been bound.

    def is_copy_of(self, other: "Record") -> bool:
        same_call = _without_mount_options(self.request) == _without_mount_options(other.request)
        return same_call and (self.requirement, self.created) == (other.requirement, other.created)

    def with_warnings_of(self, other: "Record") -> "Record":
        """Where two records speak of one disk, whatever tells against deleting it counts."""
        return replace(self, marked=self.marked or other.marked, keep=self.keep or other.keep)


class EntryText(Struct, frozen=True, eq=False, gc=False):
    """Stands for an entry's text, which `str` gives. The texts of a full journal would take 9 MiB."""

    record: Record
    chunks: Mapping[str, str]

    def __str__(self) -> str:
        return entry_text(self.record, self.chunks)


Content = str | EntryText  # The value of an annotation.


class _Version(Stored, frozen=True):
    version: int


class _Entry(_Version, frozen=True):
    created: float
    request: VolumeRequest = msgspec.field(name="order")
    term: int | None = None
    requisite: tuple[Segment, ...] = ()
    table: tuple[str, ...] = ()  # In place of a long `requisite`: the keys of its chunks.
    start: int = 0
    claim_gone: bool = False
    marked: bool = False
    keep: bool = False
    volumes_version: str = ""


_decode_version = msgspec.json.Decoder(_Version).decode
_decode_entry = msgspec.json.Decoder(_Entry).decode


def _digest(text: str | bytes, digits: int) -> str:
    return hashlib.sha256(text.encode() if isinstance(text, str) else text).hexdigest()[:digits]


def page_labels(driver: str, node: str = "") -> dict[str, str]:
    labels = {JOURNAL_LABEL: "node" if node else "controller", DRIVER_LABEL: driver}
    labels |= {NODE_LABEL: node} if node else {}
    return {key: value if is_label_value(value) else _digest(value, 32) for key, value in labels.items()}


def page_name(driver: str, node: str, number: int) -> str:
    stem = re.sub(r"[^a-z0-9]+", "-", f"{driver}-journal-{node}".lower())[:200].strip("-")
    return f"{stem}-{_digest(f'{driver}/{node}', 8)}-{number}"


def entry_key(record: Record, suffix: int) -> str:
    return f"{ENTRY}{record.request.claim.uid}.{suffix:08x}"


def size_of(key: str, content: Content) -> int:
    """What an annotation counts against the API server's limit."""
    text = str(content)
    return len(key) + (len(text) if text.isascii() else len(text.encode()))


def encode(record: Record) -> tuple[str, Mapping[str, str]]:
    """The entry's text, and the chunks that it refers to, by their keys."""
    requisite = record.requirement.requisite if record.requirement else ()
    chunks = _chunks(requisite) if requisite and len(requisite) * len(requisite[-1]) > _INLINE_PAIRS else shared({})
    return entry_text(record, chunks), chunks


def entry_text(record: Record, chunks: Mapping[str, str]) -> str:
    """An entry that is written again keeps its chunks, since another zlib may pack the same segments differently."""
    requirement = record.requirement or Requirement(())
    entry = _Entry(
        version=VERSION,
        created=record.created,
        request=_without_mount_options(record.request),
        term=record.term,
        requisite=() if chunks else requirement.requisite,
        table=tuple(chunks),
        start=requirement.start,
        claim_gone=record.claim_gone,
        marked=record.marked,
        keep=record.keep,
        volumes_version=record.volumes_version,
    )
    return msgspec.json.encode(entry).decode()


def _without_mount_options(request: VolumeRequest) -> VolumeRequest:
    """They can hold passwords, so they are read from the class again and never stored."""
    return replace(request, mount_options=()) if request.mount_options else request


@lru_cache(maxsize=16)
def _chunks(requisite: tuple[Segment, ...]) -> Mapping[str, str]:
    packed = zlib.compress(msgspec.json.encode(requisite))
    text, stem = base64.b64encode(packed).decode(), TABLE + _digest(packed, 24)
    return {f"{stem}.{at // CHUNK_BYTES}": text[at : at + CHUNK_BYTES] for at in range(0, len(text), CHUNK_BYTES)}


@lru_cache(maxsize=16)
def _unpacked(text: str) -> tuple[Segment, ...]:
    plain = zlib.decompressobj().decompress(base64.b64decode(text), _MAX_TABLE_BYTES)
    return tuple(map(shared_segment, msgspec.json.decode(plain, type=tuple[Segment, ...])))


def decode(text: str, chunk: Callable[[str], str]) -> tuple[Record, tuple[str, ...]]:
    """The record and the keys of its chunks. `chunk` looks one up, or raises KeyError."""
    try:
        if (version := _decode_version(text).version) != VERSION:
            raise Unreadable(f"it has format version {version}, and this release reads {VERSION}")
        entry = _decode_entry(text)
        requisite = _unpacked("".join(map(chunk, entry.table))) if entry.table else shared(entry.requisite)
    except KeyError as missing:
        raise Unreadable(f"its list of segments, {missing}, is missing") from None
    except (ValueError, RecursionError, msgspec.DecodeError, zlib.error) as error:
        raise Unreadable(f"it is damaged: {error}") from None
    if requisite and not 0 <= entry.start < len(requisite):
        raise Unreadable(f"it is damaged: it prefers segment {entry.start} of {len(requisite)}")
    _check_request(entry.request)
    record = Record(
        request=with_shared_fields(replace(entry.request, claim=with_shared_fields(entry.request.claim))),
        requirement=Requirement(requisite, entry.start) if requisite else None,
        created=entry.created,
        term=entry.term,
        claim_gone=entry.claim_gone,
        marked=entry.marked,
        keep=entry.keep,
        volumes_version=entry.volumes_version,
    )
    return record, entry.table


def _check_request(request: VolumeRequest) -> None:
    """Well-formed JSON can still hold what no CreateVolume request, URL or annotation's key can."""
    claim = request.claim
    if not 0 <= request.size <= MAX_BYTES or any(mode not in _ACCESS_MODES for mode in request.csi_access_modes):
        raise Unreadable("it is damaged: its size or an access mode is out of range")
    names_are_valid = is_dns_subdomain(request.name) and is_dns_subdomain(claim.name)
    if not (names_are_valid and is_dns_label(claim.namespace) and is_dns_label(claim.uid)):
        raise Unreadable("it is damaged: the name of its volume or its claim is not valid")


def read_entries(annotations: Mapping[str, str]) -> Iterator[tuple[str, Record | Unreadable]]:
    """Each entry among the annotations of one journal's pages, with its key."""
    for key, text in annotations.items():
        if key.startswith(ENTRY):
            try:
                yield key, decode(text, annotations.__getitem__)[0]
            except Unreadable as reason:
                yield key, reason
