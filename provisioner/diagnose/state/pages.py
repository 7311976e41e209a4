"""Gives a dump's memory back as its objects pile up, so that the two are never in memory together."""

import mmap
from collections.abc import Collection, Iterable, Iterator

import msgspec

from provisioner.diagnose.state.trees import Finding, Found

_OBJECTS_BETWEEN_RELEASES = 1000
_BYTES_BETWEEN_RELEASES = 1 << 20  # A whole number of pages.


class Buffer(mmap.mmap):
    """An anonymous mapping, for what was piped or unpacked. A page that it has given back reads as zeros."""

    lines_lost = 0


def releasing_pages(findings: Iterable[Finding], file: mmap.mmap) -> Iterator[Finding]:
    """Nothing is lost: a page that is needed again comes from the file."""
    for count, finding in enumerate(findings):
        if count % _OBJECTS_BETWEEN_RELEASES == 0:
            file.madvise(mmap.MADV_DONTNEED)
        yield finding


def using_up(findings: Iterable[Finding], buffer: Buffer, whole_kinds: Collection[str]) -> Iterator[Finding]:
    """Of the stored objects, only those of `whole_kinds` keep their source.

    The objects come in the buffer's order, so the sum of their sizes never reaches a byte that has yet to be decoded.
    """
    decoded = released = 0
    for finding in findings:
        if isinstance(finding, Found) and isinstance(source := finding.source, msgspec.Raw):
            decoded += len(source)
            yield Found(finding.kind, finding.obj, source.copy() if finding.kind in whole_kinds else None, True)
        else:
            yield finding
        while released + _BYTES_BETWEEN_RELEASES <= decoded:
            buffer.lines_lost += buffer[released : released + _BYTES_BETWEEN_RELEASES].count(b"\n")
            buffer.madvise(mmap.MADV_DONTNEED, released, _BYTES_BETWEEN_RELEASES)
            released += _BYTES_BETWEEN_RELEASES
