"""From a tree of dicts and lists, as YAML or JSON gave it, to the objects in it.

Scalars are taken as text, and each kind's model knows which of them are numbers. Nulls are left out, as the API server
leaves them out.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

import msgspec

from provisioner.diagnose.state.fields import Path, misspellings
from provisioner.diagnose.state.kinds import KINDS, is_ours, meant_by
from provisioner.textfiles import MAX_DEPTH, TOO_DEEP

Found = tuple[str, Any]  # A kind and its object, which is None for a kind that we do not use.

# In these maps a null is an empty string: `node-role.kubernetes.io/worker:` is a label.
_STRING_MAPS = frozenset({"labels", "matchLabels", "nodeSelector", "annotations", "parameters"})
# In these fields, YAML's other words for true and false count.
_BOOLEAN_FIELDS = frozenset({"unschedulable", "storageCapacity", "attachRequired"})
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


class Misfit(Exception):
    """The value at `path` in the tree is not what belongs there."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(cause)
        self.path = path


def objects_in_tree(tree: Any, version: str = "", kind: str = "") -> list[Found]:
    """`version` and `kind` count for an object that does not give its own. Raises Misfit."""
    return list(_objects(_normalised(tree), (), version, kind))


def is_list(kind: str) -> bool:
    """Whether an object of this kind that has `items` is a list of objects."""
    return kind.endswith("List") or not kind


def item_type(version: str, kind: str) -> tuple[str, str]:
    """The API server leaves both out of the items of a PodList. A plain List says nothing of its items."""
    return ("", "") if kind in ("", "List") else (version, kind.removesuffix("List"))


def _normalised(tree: Any, field: str = "", depth: int = 0) -> Any:
    if depth > MAX_DEPTH:
        raise Misfit((), TOO_DEEP)
    if isinstance(tree, dict):
        keeps_nulls = field in _STRING_MAPS
        kept = ((key, value) for key, value in tree.items() if value is not None or keeps_nulls)
        return {key: _normalised(value, "" if keeps_nulls else key, depth + 1) for key, value in kept}
    if isinstance(tree, list):
        return [_normalised(item, "", depth + 1) for item in tree if item is not None]
    if isinstance(tree, str):
        return _YAML_BOOLEANS.get(tree.lower(), tree) if field in _BOOLEAN_FIELDS else tree
    return "" if tree is None else json.dumps(tree)


def _objects(tree: Any, path: Path, version: str, kind: str) -> Iterator[Found]:
    if isinstance(tree, list):
        for number, item in enumerate(tree):
            yield from _objects(item, (*path, number), version, kind)
        return
    if not isinstance(tree, dict):
        raise Misfit(path, f"expected a Kubernetes object, but found the text {tree[:40]!r}")
    version, kind = tree.get("apiVersion", version), tree.get("kind", kind)
    if not isinstance(version, str) or not isinstance(kind, str):
        raise Misfit(path, "apiVersion and kind must be plain text")
    if "items" in tree and is_list(kind):
        yield from _objects(tree["items"], (*path, "items"), *item_type(version, kind))
    elif is_ours(version, kind):
        yield kind, _converted(tree, path, kind)
    elif meant := meant_by(version, kind):
        raise Misfit((*path, "kind"), f"there is no kind {kind[:100]!r}. Write {meant}")
    elif kind:
        yield kind, None
    elif "metadata" in tree:
        raise Misfit(path, "the object has no kind")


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
