"""What is particular to the bundles that people's tools write.

| Tool | Its habit |
|---|---|
| `kubectl cluster-info dump` | On standard output, the containers' logs stand between the lists |
| troubleshoot.sh | Older ones leave `kind` out. `pvcs-errors.json` says that some claims could not be listed |
| must-gather | YAML, most of it of kinds that we do not use |
| OpenShift Insights | One object to a file, without `kind`, and of most kinds only a sample |
"""

import codecs
import re
from collections.abc import Iterator

from provisioner.diagnose.state.documents import Content
from provisioner.diagnose.state.kinds import KINDS

_BY_FILE_NAME = {
    **{name.lower(): name for name in KINDS},
    **{kind.resource.plural: name for name, kind in KINDS.items()},
    "pvs": "PersistentVolume",
    "pvcs": "PersistentVolumeClaim",
}
_WHOLE_IN_INSIGHTS = ("Node", "StorageClass")
_IN_INSIGHTS = re.compile(r"(?:^|/)(?:config|conditional/namespaces/[^/]+)/(\w+)/")
_BUNDLE_ROOT = re.compile(r"(.*?/|)(?:cluster-resources|cluster-scoped-resources|insights-operator)/")

_LOG_START = b"==== START logs for "
_LOG_START_LINE = re.compile(rb"==== START (logs for container \S{1,300} of pod \S{1,400} ====)")
_OLD_LAST_LINE = re.compile(rb"(?<=\n)Cluster info dumped to standard output\s*\Z")
_LONGEST_MARK = 1000

_MAY_BE_OBJECTS = re.compile(rb"\b(apiVersion|kind|metadata)\\?[\"']?\s*:")
_START_OF_DUMP = re.compile(rb'(\xef\xbb\xbf)?(---\s+)?(apiVersion: |\{\s*"apiVersion"|\{\s*"kind": ?"\w*List")')
_YAML_CONTENT = re.compile(rb"^[ \t]*(?!---)[^#\s]", re.MULTILINE)
_UID = re.compile(rb"uid[\"']?: *[\"']?\w*[-a-z]")  # A user's number, as in `uid: 1000`, is none.
_API_VERSION = re.compile(rb"apiVersion[\"']?\s*:|^kind:", re.MULTILINE)
_ANY_KIND = re.compile(rb"kind[\"']?\s*:\s*[\"']?([A-Z]\w*?)(?:List)?\b")
_OUTER_YAML_KIND = re.compile(rb"\n(?:- |  )?kind: ([A-Z]\w*?)(?:List)?\b")


def without_logs(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """The same bytes, but for the logs in a `cluster-info dump`. Those may hold anything, and be gigabytes long."""
    rest, end_mark = b"\n", b""
    is_first = True
    for piece in pieces:
        rest += piece
        while True:
            if end_mark:
                _, found, after = rest.partition(end_mark)
                if not found:
                    rest = rest[-_LONGEST_MARK:]
                    break
                rest, end_mark = after, b""
            position = rest.find(b"\n" + _LOG_START) + 1
            start = _LOG_START_LINE.match(rest, position) if position else None
            # A mark may lie across two pieces, so the end of this one is looked at again.
            kept = position if start else max(len(rest) - _LONGEST_MARK, 0)
            if kept:
                yield rest[is_first:kept]
                rest, is_first = rest[kept:], False
            if not start:
                break
            end_mark = b"==== END " + start[1]
    if not end_mark:
        yield _OLD_LAST_LINE.sub(b"", rest[is_first:])


def has_logs(content: Content) -> bool:
    """Whether `without_logs` would leave anything out."""
    if content[: len(_LOG_START)] == _LOG_START or _OLD_LAST_LINE.search(content[-_LONGEST_MARK:]):
        return True
    return content.find(b"\n" + _LOG_START, 0) >= 0


def may_hold_objects(head: bytes) -> bool:
    """Judges a file by its start. The zeros are those of UTF-16."""
    return bool(_MAY_BE_OBJECTS.search(head.replace(b"\0", b"")))


def starts_as_dump(head: bytes) -> bool:
    """For a file whose name does not tell. A log, also one of JSON lines, starts otherwise."""
    return bool(_START_OF_DUMP.match(head)) and is_dump(head)


def is_blank(content: Content) -> bool:
    """Whether YAML has only comments and separators, as when a template has rendered nothing."""
    return not _YAML_CONTENT.search(content[:].removeprefix(codecs.BOM_UTF8))


def is_dump(content: Content) -> bool:
    return bool(_UID.search(content))


def is_manifest(content: Content) -> bool:
    return not is_dump(content) and bool(_API_VERSION.search(content))


def kinds_mentioned(content: Content) -> set[str]:
    """For a file that cannot be parsed. It errs towards too many."""
    return {match[1].decode() for match in _ANY_KIND.finditer(content)}


def kinds_in_yaml_dump(content: Content) -> set[str]:
    """The kinds in YAML as Go programs print it, found far faster than by parsing. Empty for any other file."""
    if not content[:20].startswith((b"---\napiVersion: ", b"apiVersion: ", b"- apiVersion: ")) or not is_dump(content):
        return set()
    return {match[1].decode() for match in _OUTER_YAML_KIND.finditer(content)} - {"List"}


def kind_by_place(path: str) -> str:
    """The kind that a path such as `pod/NAMESPACE/NAME.json`, `node/NAME.json` or `nodes.json` stands for, or ""."""
    grandparent, parent, name = map(_kind_named, ["", "", *path.rpartition(".")[0].split("/")][-3:])
    if grandparent and KINDS[grandparent].namespaced:
        return grandparent
    return parent or name


def kind_not_listed(path: str, content: Content) -> str:
    """The kind of which this file says that listing it failed, or ""."""
    if content[:100].startswith((b"Error from server", b"error: ")):  # What kubectl printed in place of the list.
        return kind_by_place(path)
    name = path.rpartition("/")[2]
    return _kind_named(name.removesuffix("-errors.json")) if name.endswith("-errors.json") else ""


def is_sample(path: str, kind: str) -> bool:
    """Whether the objects of this kind, in a file that is placed by its kind, are only some of the cluster's."""
    return kind not in _WHOLE_IN_INSIGHTS and kind in map(_kind_named, _IN_INSIGHTS.findall(path))


def root_of_bundle(path: str) -> str | None:
    """The top folder of the bundle that this path gives away, if it does."""
    found = _BUNDLE_ROOT.match(path)
    return found[1] if found else None


def _kind_named(name: str) -> str:
    return _BY_FILE_NAME.get(name.replace("-", "").replace("_", ""), "")
