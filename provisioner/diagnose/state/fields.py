"""Finds a manifest's misspelled fields. To skip one as unknown would drop a rule, and let a broken plan pass."""

from collections.abc import Iterator
from difflib import get_close_matches
from functools import cache
from typing import Any

from msgspec import inspect

from provisioner.kube.api import pods, selectors, types

Path = tuple[str | int, ...]

# Of these we read every field that Kubernetes has. Of the others, only a slip in case or number is sure to be one.
_COMPLETE = frozenset[type](
    (
        *(pods.Affinity, pods.NodeAffinity, pods.WeightedNodeTerm, pods.Spread, selectors.Selector),
        *(pods.PodAffinity, pods.PodTerm, pods.WeightedPodTerm),
        *(types.NodeSelector, types.SelectorTerm, types.TopologyTerm, types.Expression),
        *(types.ClaimSpec, types.VolumeAffinity),
    )
)
_described = cache(inspect.type_info)


def misspellings(tree: Any, shape: type) -> Iterator[tuple[Path, str]]:
    """Where each is, and what to do about it."""
    return _walk(tree, _described(shape), ())


def _walk(tree: Any, info: inspect.Type, path: Path) -> Iterator[tuple[Path, str]]:
    if isinstance(info, inspect.UnionType):
        for member in info.types:
            yield from _walk(tree, member, path)
    elif isinstance(info, inspect.CollectionType) and isinstance(tree, list):
        for number, item in enumerate(tree):
            yield from _walk(item, info.item_type, (*path, number))
    elif isinstance(info, inspect.StructType) and isinstance(tree, dict):
        fields = {field.encode_name: field.type for field in info.fields}
        for name, value in tree.items():
            if name in fields:
                yield from _walk(value, fields[name], (*path, name))
            elif meant := [field for field in fields if _stem(field) == _stem(name)]:
                yield (*path, name), f"Write {meant[0]}"
            elif info.cls in _COMPLETE:
                meant = get_close_matches(name[:100], fields, 1, 0.8)
                yield (*path, name), f"Write {meant[0]}, or check its indentation" if meant else _choice(fields)


def _choice(fields: dict[str, inspect.Type]) -> str:
    return f"Check its indentation: the fields here are {', '.join(fields)}"


def _stem(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "").replace("ies", "y").removesuffix("s")
