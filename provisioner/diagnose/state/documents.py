"""From the content of one file to the objects in it.

YAML and JSON each have one reader, and both end in `trees`, which checks an object and says what is wrong with it.
JSON objects that an API server stored need no such check, and are decoded straight from the file's bytes.
"""

import codecs
import mmap
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache
from sys import intern
from typing import Any

import msgspec
import yaml

from provisioner.diagnose.state.fields import Path
from provisioner.diagnose.state.kinds import KINDS, is_ours
from provisioner.diagnose.state.pages import Buffer, releasing_pages, using_up
from provisioner.diagnose.state.thinning import thinned
from provisioner.diagnose.state.trees import Finding, Found, Listed, Misfit, is_list, item_type, objects_in_tree
from provisioner.textfiles import TOO_DEEP, FileError, fields_of, is_null, line_of, text_of, yaml_documents

MAX_YAML_BYTES = 128 << 20
_MAX_FLOW_BYTES = 1 << 20  # Anything larger is a JSON dump that was cut short, on which YAML would spend minutes.

Content = bytes | mmap.mmap
_STARTS_AS_JSON = re.compile(rb"(?:\xef\xbb\xbf)?\s*[{\[]")
_DOCUMENT_SEPARATOR_OR_TEMPLATE = re.compile(rb"^(---|\s*\{\{)", re.MULTILINE)
_SURROGATE = re.compile(rb"\\u[dD](?:([89abAB]\w\w\\u[dD][c-fC-F]\w\w)|[89a-fA-F]\w\w)")
_TYPED_SCALARS = {f"tag:yaml.org,2002:{name}" for name in ("bool", "int", "float")}


class _Identity(msgspec.Struct, gc=False):
    name: str = ""
    uid: str = ""


class _Envelope(msgspec.Struct, rename="camel", gc=False):
    api_version: str = ""
    kind: str = ""
    metadata: _Identity | None = None
    items: list[msgspec.Raw] | None = None

    @property
    def is_list(self) -> bool:
        return self.items is not None and is_list(self.kind)


_decoder = cache(msgspec.json.Decoder)
_decode_outside = _decoder(_Envelope | list[msgspec.Raw]).decode


def objects_in(content: Content, kind: str = "", whole_kinds: Collection[str] | None = None) -> list[Finding]:
    """`kind` is that of objects which do not give their own. Raises FileError.

    A caller that gives `whole_kinds` needs the source of no other stored object, and does not read the content again.
    """
    try:
        # A dump can have hundreds of megabytes, so clean JSON is never copied.
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            return _from_json(content, kind, whole_kinds)
        return _from_any_text(text_of(content[:]).encode(), kind)
    except RecursionError:
        raise FileError(1, TOO_DEEP) from None


def _from_any_text(content: bytes, kind: str) -> list[Finding]:
    if not _STARTS_AS_JSON.match(content):
        return _from_yaml(content, kind)
    # Half of a surrogate pair, as in a message that was cut short, is no character.
    content = _SURROGATE.sub(lambda escape: escape[0] if escape[1] else b"?", content)
    try:
        return _from_json(content, kind)
    except msgspec.DecodeError as error:
        complaint = _json_syntax_error(content, error)
    # YAML in flow style starts as JSON does, and so do JSON objects with --- between them.
    if _DOCUMENT_SEPARATOR_OR_TEMPLATE.search(content):
        return _from_yaml(content, kind)
    with suppress(FileError):
        if len(content) <= _MAX_FLOW_BYTES:
            return _from_yaml(content, kind)
    raise complaint


def _from_yaml(content: bytes, kind: str) -> list[Finding]:
    if len(content) > MAX_YAML_BYTES:
        raise FileError(1, f"it is larger than the limit of {MAX_YAML_BYTES >> 20} MiB for YAML. Save it with -o json")
    found: list[Finding] = []
    for document in yaml_documents(_without_helm_prose(content.decode())):
        try:
            found += objects_in_tree(_tree_of(document), kind=kind)
        except Misfit as misfit:
            raise FileError(line_of(document, misfit.path), str(misfit)) from None
    return found


def _without_helm_prose(text: str) -> str:
    """`helm install --dry-run` puts prose before and after the manifests. Line numbers stay as they are."""
    if not (text.startswith(("NAME: ", "Release ")) and re.search(r"^MANIFEST:", text, re.MULTILINE)):
        return text
    before_notes = re.split(r"^NOTES:", text, maxsplit=1, flags=re.MULTILINE)[0]
    prose, separator, manifests = before_notes.partition("\n---")
    return "\n" * prose.count("\n") + separator + manifests


def _tree_of(node: yaml.Node) -> Any:
    """Dicts, lists, None and text. What looks like a number or a boolean stays a node: `zone: 01` may mean either."""
    if isinstance(node, yaml.SequenceNode):
        return [_tree_of(item) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        _check_keys(node)
        return {key.value: _tree_of(value) for key, value in fields_of(node)}
    if node.tag in _TYPED_SCALARS:
        return node
    return None if is_null(node) else node.value


def _check_keys(mapping: yaml.MappingNode) -> None:
    seen: set[str] = set()
    for key, _ in mapping.value:
        if not isinstance(key, yaml.ScalarNode):
            advice = "If this is a Helm template, give `helm template`'s output"
            raise FileError(line_of(key), f"a key is not plain text. {advice}")
        if key.value in ("kind", "metadata") and {"kind", "metadata"} <= seen:
            raise FileError(line_of(key), f"{key.value} is given twice. Put a line of --- between two objects")
        seen.add(key.value)


def _from_json(content: Content, kind: str, whole_kinds: Collection[str] | None = None) -> list[Finding]:
    """A Buffer holds valid UTF-8, and all syntax is checked before the first finding. So none is used up in vain."""
    if not _STARTS_AS_JSON.match(content):
        raise msgspec.DecodeError
    findings = _from_json_values(content, kind)
    if isinstance(content, Buffer):
        return thinned(findings if whole_kinds is None else using_up(findings, content, whole_kinds))
    return thinned(releasing_pages(findings, content) if isinstance(content, mmap.mmap) else findings)


def _from_json_values(content: Content, kind: str) -> Iterator[Finding]:
    """Several values may follow each other, as jq and `kubectl cluster-info dump` print them."""
    text = memoryview(content)[len(codecs.BOM_UTF8) if content[:3] == codecs.BOM_UTF8 else 0 :]
    if lists := _only_lists(text):
        for envelope in lists:
            yield from _from_json_list(envelope, content, "", kind)
    else:
        for value in _decoder(msgspec.Raw).decode_lines(text):
            yield from _from_json_value(value, content, "", kind)


def _only_lists(text: memoryview) -> list[_Envelope]:
    """Empty if the text holds anything else. A dump does not, and is spared one pass over its bytes."""
    try:
        envelopes: list[_Envelope] = _decoder(_Envelope).decode_lines(text)
    except msgspec.ValidationError:
        return []
    return envelopes if all(envelope.is_list for envelope in envelopes) else []


def _from_json_list(envelope: _Envelope, content: Content, version: str, kind: str) -> Iterator[Finding]:
    item_version, item_kind = item_type(envelope.api_version or version, envelope.kind)
    if is_ours(item_version, item_kind):
        yield Listed(item_kind)
    for item in envelope.items or ():
        yield from _from_json_value(item, content, item_version, item_kind or kind)


def _from_json_value(value: msgspec.Raw, content: Content, version: str, kind: str) -> Iterable[Finding]:
    """`version` and `kind` are what the list that holds the value says of its items."""
    with suppress(msgspec.ValidationError):
        envelope = _decode_outside(value)
        if isinstance(envelope, list):
            envelope = _Envelope(items=envelope)
        if envelope.is_list:
            return _from_json_list(envelope, content, version, kind)
        version = envelope.api_version or version
        kind = intern(envelope.kind or kind)
        if kind and envelope.metadata and envelope.metadata.uid and envelope.metadata.name:
            obj = _decoder(KINDS[kind].shape).decode(value) if is_ours(version, kind) else None
            return [Found(kind, obj, value, is_stored=True)]
    try:
        return list(objects_in_tree(msgspec.json.decode(value), version, kind))
    except Misfit as misfit:
        raise FileError(_line_in_json(content, bytes(value), misfit.path), str(misfit)) from None
    except msgspec.ValidationError:
        raise FileError(
            _line_in_json(content, bytes(value), ()), "the object holds a number that is too large"
        ) from None


def _line_in_json(content: Content, value: bytes, path: Path) -> int:
    """JSON decoders keep no positions, but nearly all JSON is YAML too. If not, the value's first line has to do."""
    lines_above = content[: content.find(value, 0)].count(b"\n")
    lines_above += content.lines_lost if isinstance(content, Buffer) else 0
    with suppress(FileError):
        for document in yaml_documents(value.decode()):
            return lines_above + line_of(document, path)
    return lines_above + 1


def _json_syntax_error(content: bytes, error: msgspec.DecodeError) -> FileError:
    cause, _, offset = str(error).removeprefix("JSON is malformed: ").rstrip(")").partition(" (byte ")
    lines_above = content.count(b"\n", 0, int(offset) if offset else len(content) - 1)
    return FileError(lines_above + 1, f"it is not valid JSON: {cause.lower()}")
