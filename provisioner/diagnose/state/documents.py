"""From the text of one file to the objects in it.

YAML and JSON each have one reader, and both end in `trees`, which checks an object and says what is wrong with it.
JSON objects that an API server wrote need no such check. They are decoded directly, and a plain dump of them by `dump`.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec
import yaml

from provisioner.diagnose.state.dump import objects_in_dump
from provisioner.diagnose.state.kinds import KINDS, is_ours, meant_by
from provisioner.diagnose.state.trees import Found, Misfit, is_list, item_type, objects_in_tree
from provisioner.textfiles import TOO_DEEP, FileError, fields_of, is_null, line_of, yaml_documents

MAX_YAML_BYTES = 128 << 20

_STARTS_AS_JSON = re.compile(r"\s*[{\[]")
_DOCUMENT_SEPARATOR_OR_TEMPLATE = re.compile(r"^(---|\s*\{\{)", re.MULTILINE)
_SURROGATE = re.compile(r"\\u[dD](?:([89abAB]\w\w\\u[dD][c-fC-F]\w\w)|[89a-fA-F]\w\w)")


class _Envelope(msgspec.Struct, rename="camel"):
    api_version: str = ""
    kind: str = ""
    items: list[msgspec.Raw] | None = None


def objects_in(text: str) -> list[Found]:
    """Raises FileError."""
    if not _STARTS_AS_JSON.match(text):
        return _from_yaml(text)
    try:
        return _from_json(text)
    except RecursionError:
        raise FileError(1, TOO_DEEP) from None
    except msgspec.DecodeError as json_error:
        # YAML in flow style starts as JSON does, and so do JSON objects with --- between them.
        try:
            return _from_yaml(text)
        except FileError:
            if _DOCUMENT_SEPARATOR_OR_TEMPLATE.search(text):
                raise
            raise _json_syntax_error(text, json_error) from None


def _from_yaml(text: str) -> list[Found]:
    if len(text) > MAX_YAML_BYTES:
        raise FileError(1, f"it is larger than the limit of {MAX_YAML_BYTES >> 20} MiB for YAML. Save it with -o json")
    found: list[Found] = []
    for document in yaml_documents(_without_helm_prose(text)):
        try:
            found += objects_in_tree(_tree_of(document))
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
    """Dicts, lists, None, and every other scalar as the text that was typed."""
    if isinstance(node, yaml.SequenceNode):
        return [_tree_of(item) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        _check_keys(node)
        return {key.value: _tree_of(value) for key, value in fields_of(node)}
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


def _from_json(text: str) -> list[Found]:
    """Several values may follow each other, as jq prints them."""
    # Half of a surrogate pair, as in a message that was cut short, is no character.
    text = _SURROGATE.sub(lambda escape: escape[0] if escape[1] else "?", text)
    if dump := objects_in_dump(text):
        return dump
    values = msgspec.json.Decoder(msgspec.Raw).decode_lines(text)
    return [found for value in values for found in _from_json_value(value, text)]


def _from_json_value(value: msgspec.Raw, text: str, version: str = "", kind: str = "") -> Iterator[Found]:
    """`version` and `kind` are what the list that holds the value says of its items."""
    with suppress(msgspec.ValidationError):
        envelope = msgspec.json.decode(value, type=_Envelope)
        version, kind = envelope.api_version or version, envelope.kind or kind
        if envelope.items is not None and is_list(kind):
            for item in envelope.items:
                yield from _from_json_value(item, text, *item_type(version, kind))
            return
        if is_ours(version, kind):
            stored: Any = msgspec.json.decode(value, type=KINDS[kind].shape)
            if stored.metadata.uid and stored.metadata.name:
                yield kind, stored
                return
        elif kind and not meant_by(version, kind):
            yield kind, None
            return
    try:
        yield from objects_in_tree(msgspec.json.decode(value), version, kind)
    except Misfit as misfit:
        raise FileError(_line_in_json(text, bytes(value).decode(), misfit), str(misfit)) from None


def _line_in_json(text: str, value: str, misfit: Misfit) -> int:
    """JSON decoders keep no positions, but nearly all JSON is YAML too. If not, the value's first line has to do."""
    lines_above = text.count("\n", 0, text.find(value))
    with suppress(FileError):
        for document in yaml_documents(value):
            return lines_above + line_of(document, misfit.path)
    return lines_above + 1


def _json_syntax_error(text: str, error: msgspec.DecodeError) -> FileError:
    cause, _, offset = str(error).removeprefix("JSON is malformed: ").rstrip(")").partition(" (byte ")
    before = text.encode()[: int(offset)] if offset else text.rstrip().encode()
    return FileError(before.count(b"\n") + 1, f"it is not valid JSON: {cause.lower()}")
