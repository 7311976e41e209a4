"""From the bytes of one file to the objects in it."""

import codecs
import json
import re
from collections.abc import Iterator
from functools import cache, reduce
from mmap import mmap
from operator import or_
from types import GenericAlias
from typing import Any, Literal

import msgspec
from msgspec import Raw, Struct

from provisioner.diagnose.snapshot import yamltree
from provisioner.diagnose.snapshot.fields import Path, misspellings
from provisioner.diagnose.snapshot.kinds import KINDS, is_ours, meant_by
from provisioner.diagnose.snapshot.yamltree import MAX_DEPTH, STRING_MAPS, TOO_DEEP, Broken
from provisioner.kube.api.types import Slim

MAX_YAML_BYTES = 128 << 20

Found = tuple[str, Any]  # A kind and its object, which is None for a kind that we do not use.

_MARKS = (
    *((mark, "utf-32") for mark in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)),
    *((mark, "utf-16") for mark in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)),
)
_looks_like_json = re.compile(rb"\s*[{\[]").match
# How kubectl starts every object. Reading the kind from here saves one of three passes over the text.
_usual_start = re.compile(rb'\{\s*"apiVersion":\s*"([\w./-]*)",\s*"kind":\s*"(\w+)"').match
_blank = re.compile(r"\s*")
# What `kubectl get all` and its like put into a List beside our kinds.
_OFTEN_LISTED = ("Service", "ReplicaSet", "Job", "CronJob", "HorizontalPodAutoscaler", "ConfigMap", "VolumeAttachment")


class _Envelope(Struct, rename="camel"):
    api_version: str = ""
    kind: str = ""
    items: list[Raw] | None = None


class _Misfit(Exception):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(cause)
        self.path = path


def objects_in(content: bytes | mmap) -> list[Found]:
    """Raises Broken."""
    content = _as_utf8(content)
    if not _looks_like_json(content):
        return _from_yaml(content[: MAX_YAML_BYTES + 1])
    if found := _in_one_pass(content):
        return found
    data = content[:]
    try:
        try:
            return list(_from_json(data, data))
        except (msgspec.DecodeError, UnicodeDecodeError):
            return _from_odd_json(data)
    except RecursionError:
        raise Broken(1, TOO_DEEP) from None


def _as_utf8(data: bytes | mmap) -> bytes | mmap:
    encoding = next((name for mark, name in _MARKS if data[:4].startswith(mark)), None)
    if encoding is None and len(data) > 1 and (data[0] == 0) != (data[1] == 0):
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    if encoding is None:
        return data[3:] if data[:3] == codecs.BOM_UTF8 else data
    try:
        return str(data, encoding).encode()
    except UnicodeError as error:
        raise Broken(1, f"it starts as {encoding.upper()}, but is not: {getattr(error, 'reason', error)}") from None


def _text(data: bytes) -> str:
    """Every field that we judge is ASCII, so a comment in a legacy encoding does no harm."""
    if (nul := data.find(b"\0")) >= 0:
        raise Broken(data.count(b"\n", 0, nul) + 1, "it is not a text file")
    # Files that were joined have their byte order marks in the middle.
    return data.decode(errors="replace").replace("\ufeff", "").rstrip("\x1a")


def _from_yaml(data: bytes) -> list[Found]:
    if len(data) > MAX_YAML_BYTES:
        raise Broken(1, f"it is larger than the limit of {MAX_YAML_BYTES >> 20} MiB for YAML. Save it with -o json")
    text = _text(data)
    if text.startswith(("NAME: ", "Release ")) and re.search(r"^MANIFEST:", text, re.MULTILINE):
        # `helm install --dry-run` puts prose before and after the manifests.
        head, dashes, rest = re.split(r"^NOTES:", text, maxsplit=1, flags=re.MULTILINE)[0].partition("\n---")
        text = "\n" * head.count("\n") + dashes + rest
    found: list[Found] = []
    for line, tree in yamltree.trees(text):
        try:
            found += _from_tree(tree)
        except _Misfit as misfit:
            raise Broken(yamltree.line_of(text, line, misfit.path), str(misfit)) from None
    return found


def _from_odd_json(data: bytes) -> list[Found]:
    """Several values in a row, as jq prints them; YAML in flow style; or a mistake."""
    text, found = _text(data), list[Found]()
    decoder, at = json.JSONDecoder(parse_int=str, parse_float=str), 0
    try:
        while (blank := _blank.match(text, at)) and (start := blank.end()) < len(text):
            tree, at = decoder.raw_decode(text, start)
            if re.search(r"\\u[dD][89a-fA-F]", text[start:at]):  # Half of a surrogate pair could not be printed.
                tree = json.loads(json.dumps(tree, ensure_ascii=False).encode(errors="replace"))
            found += _from_loose_json(tree, text[start:at].encode(), data)
    except json.JSONDecodeError as error:
        try:
            return _from_yaml(data)
        except Broken:
            if re.search(r"^(---|\s*\{\{)", text, re.MULTILINE):
                raise
            raise Broken(error.lineno, f"it is not valid JSON: {error.msg} (column {error.colno})") from None
    return found


@cache
def _decoder(shape: type) -> Any:
    return msgspec.json.Decoder(shape).decode


@cache
def _plain_list() -> type:
    def tagged(kind: str, shape: type) -> type:
        return msgspec.defstruct(kind, [("api_version", str, "")], bases=(shape,), tag_field="kind", tag=kind)

    shapes = {**dict.fromkeys(_OFTEN_LISTED, Slim), **{name: kind.shape for name, kind in KINDS.items()}}
    item = reduce(or_, (tagged(kind, shape) for kind, shape in shapes.items()))
    return msgspec.defstruct("List", [("items", GenericAlias(list, item)), ("kind", Literal["List"], "List")])


def _in_one_pass(data: bytes | mmap) -> list[Found]:
    """Most of a large snapshot's time goes into scanning its text. Empty unless it is a List as kubectl prints it."""
    try:
        items = [(type(item).__name__, item) for item in _decoder(_plain_list())(data).items]
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return []
    found = [(kind, item if is_ours(item.api_version, kind) else None) for kind, item in items]
    return found if all(obj is None or obj.metadata.name for _, obj in found) else []


def _from_json(raw: bytes | Raw, whole: bytes, version: str = "", kind: str = "") -> Iterator[Found]:
    """Decodes straight from the bytes what the API server wrote, and leaves all else to the slower, lenient way."""
    try:
        if (start := _usual_start(raw)) and not start[2].endswith(b"List"):
            envelope = _Envelope(start[1].decode(), start[2].decode())
        else:
            envelope = _decoder(_Envelope)(raw)
        own_version, own_kind = envelope.api_version or version, envelope.kind or kind
        if envelope.items is not None and (own_kind.endswith("List") or not own_kind):
            for item in envelope.items:
                yield from _from_json(item, whole, *_of_items(own_version, own_kind))
            return
        if is_ours(own_version, own_kind):
            if (obj := _decoder(KINDS[own_kind].shape)(raw)).metadata.name:
                yield own_kind, obj
                return
        elif own_kind and raw is not whole and not meant_by(own_version, own_kind):
            yield own_kind, None
            return
    except msgspec.ValidationError:
        pass
    yield from _from_loose_json(msgspec.json.decode(raw), bytes(raw), whole, version, kind)


def _from_loose_json(tree: Any, source: bytes, whole: bytes, version: str = "", kind: str = "") -> list[Found]:
    try:
        return list(_from_tree(_like_yaml(tree), (), version, kind))
    except _Misfit as misfit:
        above = whole.count(b"\n", 0, max(whole.find(source), 0))
        raise Broken(above + yamltree.line_of(_text(source), 1, misfit.path), str(misfit)) from None


def _like_yaml(tree: Any, depth: int = 0, of_strings: bool = False) -> Any:
    """The tree that yamltree would have built."""
    if depth > MAX_DEPTH:
        raise _Misfit((), TOO_DEEP)
    if isinstance(tree, dict):
        kept = ((key, value) for key, value in tree.items() if value is not None or of_strings)
        return {key: _like_yaml(value, depth + 1, key in STRING_MAPS) for key, value in kept}
    if isinstance(tree, list):
        return [_like_yaml(value, depth + 1) for value in tree if value is not None]
    return tree if isinstance(tree, str) else "" if tree is None else json.dumps(tree)


def _of_items(version: str, kind: str) -> tuple[str, str]:
    """The API server leaves both out of the items of a PodList. A plain List says nothing of its items."""
    return ("", "") if kind in ("", "List") else (version, kind.removesuffix("List"))


def _from_tree(tree: Any, path: Path = (), version: str = "", kind: str = "") -> Iterator[Found]:
    if len(path) > MAX_DEPTH:
        raise _Misfit((), TOO_DEEP)
    if isinstance(tree, list):
        for number, item in enumerate(tree):
            yield from _from_tree(item, (*path, number), version, kind)
        return
    if not isinstance(tree, dict):
        raise _Misfit(path, f"expected a Kubernetes object, but found the text {tree[:40]!r}")
    version, kind = tree.get("apiVersion", version), tree.get("kind", kind)
    if not isinstance(version, str) or not isinstance(kind, str):
        raise _Misfit(path, "apiVersion and kind must be plain text")
    if "items" in tree and (kind.endswith("List") or not kind):
        yield from _from_tree(tree["items"], (*path, "items"), *_of_items(version, kind))
    elif is_ours(version, kind):
        yield kind, _converted(tree, path, kind)
    elif meant := meant_by(version, kind):
        raise _Misfit((*path, "kind"), f"there is no kind {kind[:100]!r}. Write {meant}")
    elif kind:
        yield kind, None
    elif "metadata" in tree:
        raise _Misfit(path, "the object has no kind")


def _converted(tree: dict[str, Any], path: Path, kind: str) -> Any:
    meta = tree.get("metadata")
    name = meta.get("name") or meta.get("generateName") if isinstance(meta, dict) else None
    if not isinstance(meta, dict) or not isinstance(name, str):
        raise _Misfit((*path, "metadata"), f"the {kind} has no metadata.name")
    # What an API server has stored has a UID, and may have fields that are newer than we are.
    for steps_to, way_out in () if meta.get("uid") else misspellings(tree, KINDS[kind].shape):
        raise _Misfit((*path, *steps_to), f"{kind} {name[:253]}: there is no field {steps_to[-1]!r:.100}. {way_out}")
    try:
        return msgspec.convert({**tree, "metadata": {**meta, "name": name}}, KINDS[kind].shape, strict=False)
    except msgspec.ValidationError as error:
        # A check of ours names a field within its object, and msgspec then names that object.
        cause, *places = str(error).split(" - at `$")
        where = "".join(place.rstrip("`") for place in reversed(places)).strip(".").replace("[...]", "")
        steps = (int(step) if step.isdecimal() else step for step in re.findall(r"\w+", where))
        for theirs, ours in _WORDS.items():
            cause = cause.replace(theirs, ours)
        cause = cause[0].lower() + cause[1:200]
        raise _Misfit((*path, *steps), f"{kind} {name[:253]}: " + (f"{where}: {cause}" if where else cause)) from None


_WORDS = {
    " | null": "",
    "`object`": "a mapping",
    "`array`": "a list",
    "`str`": "text",
    "`int`": "a whole number",
    "`bool`": "true or false",
    "Object missing required field": "it lacks",
    "Invalid enum value": "unknown value",
}
