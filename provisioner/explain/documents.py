"""From the bytes of one file to the objects in it."""

import codecs
import json
import re
from collections.abc import Iterator
from functools import cache
from typing import Any

import msgspec
from msgspec import Raw, Struct

from provisioner.explain import yamltree
from provisioner.explain.kinds import KINDS
from provisioner.explain.yamltree import MAX_DEPTH, STRING_MAPS, TOO_DEEP, Broken

MAX_YAML_BYTES = 128 << 20

Found = tuple[str, Any]  # A kind and its object, which is None for a kind that we do not use.
Path = tuple[str | int, ...]

_MARKS = (
    *((mark, "utf-32") for mark in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)),
    *((mark, "utf-16") for mark in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)),
)
_looks_like_json = re.compile(rb"\s*[{\[]").match
# How kubectl starts every object. Reading the kind from here saves one of three passes over the text.
_usual_start = re.compile(rb'\{\s*"apiVersion":\s*"([\w./-]*)",\s*"kind":\s*"(\w+)"').match
_blank = re.compile(r"\s*")


class _Envelope(Struct, rename="camel"):
    api_version: str = ""
    kind: str = ""
    items: list[Raw] | None = None


class _Misfit(Exception):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(cause)
        self.path = path


def objects_in(data: bytes) -> list[Found]:
    """Raises Broken."""
    data = _as_utf8(data)
    if not _looks_like_json(data):
        return _from_yaml(data)
    try:
        try:
            return list(_from_json(data, data))
        except (msgspec.DecodeError, UnicodeDecodeError):
            return _from_odd_json(data)
    except RecursionError:
        raise Broken(1, TOO_DEEP) from None


def _as_utf8(data: bytes) -> bytes:
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), None)
    if encoding is None and len(data) > 1 and (data[0] == 0) != (data[1] == 0):
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    if encoding is None:
        return data.removeprefix(codecs.BOM_UTF8)
    try:
        return data.decode(encoding).encode()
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
        if _is_ours(own_version, own_kind):
            if (obj := _decoder(KINDS[own_kind].shape)(raw)).metadata.name:
                yield own_kind, obj
                return
        elif own_kind and raw is not whole:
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


def _is_ours(version: str, kind: str) -> bool:
    """Custom resources may have our kinds' names: Longhorn has a Node."""
    if kind not in KINDS:
        return False
    return not version or version.rpartition("/")[0] == KINDS[kind].resource.api_version.rpartition("/")[0]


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
    elif _is_ours(version, kind):
        yield kind, _converted(tree, path, kind)
    elif kind:
        yield kind, None
    elif "metadata" in tree:
        raise _Misfit(path, "the object has no kind")


def _converted(tree: dict[str, Any], path: Path, kind: str) -> Any:
    meta = tree.get("metadata")
    name = meta.get("name") or meta.get("generateName") if isinstance(meta, dict) else None
    if not isinstance(meta, dict) or not isinstance(name, str):
        raise _Misfit((*path, "metadata"), f"the {kind} has no metadata.name")
    try:
        return msgspec.convert({**tree, "metadata": {**meta, "name": name}}, KINDS[kind].shape, strict=False)
    except msgspec.ValidationError as error:
        cause, _, where = str(error).partition(" - at `$")
        where = where.strip(".`").replace("[...]", "")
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
