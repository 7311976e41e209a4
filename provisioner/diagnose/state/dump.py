"""Decodes a cluster's dump in one pass. It can have hundreds of megabytes, and the general JSON reader needs four.

This judges nothing and reports nothing: whatever is not a plain dump is left to that reader.
"""

import operator
from functools import cache, reduce
from typing import Any, Literal

import msgspec

from provisioner.diagnose.state.kinds import KINDS, is_ours
from provisioner.diagnose.state.trees import Found


def objects_in_dump(text: str) -> list[Found] | None:
    """None unless the text is one List, of objects that an API server stored and whose kinds are all ours."""
    try:
        items = _decoder().decode(text).items
    except msgspec.DecodeError:
        return None
    found: list[Found] = []
    for item in items:
        kind = item.__struct_config__.tag
        if not (is_ours(item.version, kind) and item.metadata.uid and item.metadata.name):
            return None
        shape: Any = KINDS[kind].shape
        found.append((kind, shape(**{field: getattr(item, field) for field in shape.__struct_fields__})))
    return found


@cache
def _decoder() -> msgspec.json.Decoder[Any]:
    """An item is one of our models with its apiVersion added, and its `kind` tells the decoder which."""
    version = ("version", str, msgspec.field(default="", name="apiVersion"))
    items = [
        msgspec.defstruct(name, [version], bases=(kind.shape,), tag_field="kind", tag=name)
        for name, kind in KINDS.items()
    ]
    any_item: Any = reduce(operator.or_, items)
    return msgspec.json.Decoder(msgspec.defstruct("Dump", [("kind", Literal["List"]), ("items", list[any_item])]))
