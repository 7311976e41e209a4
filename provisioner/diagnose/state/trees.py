"""From a tree of dicts and lists, as YAML or JSON gave it, to the objects in it.

Scalars are taken as text, and each kind's model knows which of them are numbers. Nulls are left out, as the API server
leaves them out. In a tree from YAML, what looks like a number or a boolean is still its node, which has the text.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
import yaml

from provisioner.diagnose.state.fields import Path, misspellings
from provisioner.diagnose.state.kinds import KINDS, is_ours, meant_by
from provisioner.textfiles import MAX_DEPTH, TOO_DEEP

NO_KIND = "the object has no kind"
# In these maps a null is an empty string: `node-role.kubernetes.io/worker:` is a label.
STRING_MAPS = frozenset({"labels", "matchLabels", "nodeSelector", "annotations", "parameters", "volumeAttributes"})
# In these fields, YAML's other words for true and false count.
_BOOLEAN_FIELDS = frozenset({"unschedulable", "storageCapacity", "attachRequired", "allowVolumeExpansion", "readOnly"})
_YAML_BOOLEANS = {"y": "true", "yes": "true", "on": "true", "n": "false", "no": "false", "off": "false"}
_PLAIN_WORDS = {
    " | null": "",
    "`object`": "a mapping",
    "`array`": "a list",
    "`str`": "text",
    "`int`": "a whole number",
    "`bool`": "true or false",
    "Object missing required field": "it lacks",
    "Invalid enum value": "unknown value",
}


class Found(NamedTuple):
    kind: str
    obj: Any  # None for a kind that we do not use.
    source: Any  # All that the file says of it, for `document_of`. None if the reader has no use for it.
    is_stored: bool  # Whether an API server gave it a UID. Any other object is a manifest.


class Listed(NamedTuple):
    """A list of one kind, such as a PodList. Even an empty one shows that somebody looked."""

    kind: str


class Unreadable(NamedTuple):
    """A stored object that does not fit our model."""

    kind: str
    cause: str


Finding = Found | Listed | Unreadable


class Misfit(Exception):
    """The value at `path` in the tree is not what belongs there."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(cause)
        self.path = path


def document_of(source: Any) -> dict[str, Any]:
    """The whole object, with the types that kubectl would send."""
    if isinstance(source, dict):
        source = msgspec.json.encode(source, enc_hook=_value_of)
    return msgspec.json.decode(source, type=dict[str, Any])


def _value_of(scalar: yaml.ScalarNode) -> object:
    """PyYAML takes 12:30 for a number in base 60, and kubectl for text."""
    with suppress(ValueError, KeyError):
        if ":" not in scalar.value:
            return yaml.constructor.SafeConstructor().construct_document(scalar)
    return scalar.value


def is_list(kind: str) -> bool:
    """Whether an object of this kind that has `items` is a list of objects."""
    return kind.endswith("List") or not kind


def item_type(version: str, kind: str) -> tuple[str, str]:
    """The API server leaves both out of the items of a PodList. A plain List says nothing of its items."""
    return ("", "") if kind in ("", "List") else (version, kind.removesuffix("List"))


def objects_in_tree(tree: Any, version: str = "", kind: str = "", path: Path = ()) -> Iterator[Finding]:
    """`version` and `kind` count for an object that does not give its own. Raises Misfit."""
    if len(path) > MAX_DEPTH:
        raise Misfit((), TOO_DEEP)
    if isinstance(tree, list):
        for number, item in enumerate(tree):
            yield from objects_in_tree(item, version, kind, (*path, number))
    elif isinstance(tree, dict):
        yield from _objects_in_mapping(tree, version, kind, path)
    elif tree is not None:
        raise Misfit(path, f"expected a Kubernetes object, but found the text {_normalised(tree)[:40]!r}")


def _objects_in_mapping(tree: dict[str, Any], version: str, implied_kind: str, path: Path) -> Iterator[Finding]:
    version, own_kind = tree.get("apiVersion") or version, tree.get("kind") or ""
    if not isinstance(version, str) or not isinstance(own_kind, str):
        raise Misfit(path, "apiVersion and kind must be plain text")
    kind = own_kind or implied_kind
    meta = tree.get("metadata")
    is_stored = isinstance(meta, dict) and bool(meta.get("uid"))
    if "items" in tree and is_list(own_kind):
        item_version, item_kind = item_type(version, own_kind)
        if is_ours(item_version, item_kind):
            yield Listed(item_kind)
        yield from objects_in_tree(tree["items"], item_version, item_kind or implied_kind, (*path, "items"))
    elif meant := meant_by(version, kind):
        raise Misfit((*path, "kind"), f"there is no kind {kind[:100]!r}. Write {meant}")
    elif is_ours(version, kind) and (own_kind or meta):
        try:
            yield Found(kind, _converted(_normalised(tree), path, kind), tree, is_stored)
        except Misfit as misfit:
            if not is_stored:
                raise
            yield Unreadable(kind, str(misfit))
    elif meta and not kind:
        raise Misfit(path, NO_KIND)
    elif isinstance(meta, dict) and not is_list(kind):
        yield Found(kind, None, tree, is_stored)


def _normalised(tree: Any, field: str = "", depth: int = 0) -> Any:
    if depth > MAX_DEPTH:
        raise Misfit((), TOO_DEEP)
    if isinstance(tree, dict):
        keeps_nulls = field in STRING_MAPS
        kept = ((key, value) for key, value in tree.items() if value is not None or keeps_nulls)
        return {key: _normalised(value, "" if keeps_nulls else key, depth + 1) for key, value in kept}
    if isinstance(tree, list):
        return [_normalised(item, "", depth + 1) for item in tree if item is not None]
    if isinstance(tree, yaml.ScalarNode):
        tree = tree.value
    if isinstance(tree, str):
        return _YAML_BOOLEANS.get(tree.lower(), tree) if field in _BOOLEAN_FIELDS else tree
    return "" if tree is None else json.dumps(tree)


def _converted(tree: dict[str, Any], path: Path, kind: str) -> Any:
    meta = tree.get("metadata")
    name = meta.get("name") or meta.get("generateName") if isinstance(meta, dict) else None
    if not isinstance(meta, dict) or not isinstance(name, str):
        raise Misfit((*path, "metadata"), f"the {kind} has no metadata.name")
    title = f"{kind} {name[:253]}"
    # What an API server has stored has a UID, and may have fields that are newer than we are.
    if not meta.get("uid"):
        for steps, remedy in misspellings(tree, KINDS[kind].shape):
            raise Misfit((*path, *steps), f"{title}: there is no field {steps[-1]!r:.100}. {remedy}")
    try:
        return msgspec.convert({**tree, "metadata": {**meta, "name": name}}, KINDS[kind].shape, strict=False)
    except msgspec.ValidationError as error:
        field, cause = _field_and_cause(error)
        steps = tuple(int(step) if step.isdecimal() else step for step in re.findall(r"\w+", field))
        raise Misfit((*path, *steps), ": ".join(filter(None, (title, field, cause)))) from None


def _field_and_cause(error: msgspec.ValidationError) -> tuple[str, str]:
    """A check of ours names a field within its object, and msgspec then names that object."""
    cause, *places = str(error).split(" - at `$")
    field = "".join(place.rstrip("`") for place in reversed(places)).strip(".").replace("[...]", "")
    for theirs, plain in _PLAIN_WORDS.items():
        cause = cause.replace(theirs, plain)
    return field, cause[0].lower() + cause[1:200]
