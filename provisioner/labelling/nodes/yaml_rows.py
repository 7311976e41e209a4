"""The rows of an inventory in YAML or JSON."""

import re
from collections.abc import Iterable, Iterator

import yaml

from provisioner.labelling.nodes.rows import EXPECTED, NODE, Cell, Row, check_spelling, field_named, trimmed
from provisioner.textfiles import FileError, fields_of, is_null, line_of, yaml_documents

_ESCAPED_SURROGATE = re.compile(r"\\ud[89a-f][0-9a-f]{2}", re.IGNORECASE)


def documents_in(text: str) -> Iterator[yaml.Node]:
    """JSON is YAML, but for tabs around it and the way that it escapes an emoji. No field of ours can hold one."""
    return yaml_documents(_ESCAPED_SURROGATE.sub(r"\\ufffd", text.rstrip().lstrip("\t")))


def yaml_rows(documents: Iterable[yaml.Node]) -> list[Row]:
    """Raises FileError."""
    rows = [row for document in documents for row in _rows_in(document)]
    if rows and all(row.keys() == {NODE} for row in rows):
        raise FileError(rows[0][NODE].line, "no entry has the field physical-host or rack. Put them beside node")
    return rows


def _rows_in(value: yaml.Node) -> Iterator[Row]:
    """A list of entries, lists under any keys, one entry, or a mapping from nodes' names to entries."""
    if isinstance(value, yaml.SequenceNode):
        yield from (_row(entry) for entry in value.value if not is_null(entry))
    elif isinstance(value, yaml.MappingNode) and NODE not in _own_fields(value):
        under_nodes = [inner for key, inner in value.value if str(key.value).lower() == "nodes"]
        lists = [inner for _, inner in value.value if isinstance(inner, yaml.SequenceNode)]
        if under_nodes or lists:
            for inner in under_nodes or lists:
                yield from _rows_in(inner)
        else:
            yield from (_row(entry, name) for name, entry in value.value)
    elif not is_null(value):
        yield _row(value)


def _own_fields(entry: yaml.MappingNode) -> list[str]:
    """Without those that it merges in with `<<`, which it may repeat."""
    return list(filter(None, (field_named(str(key.value)) for key, _ in entry.value)))


def _row(entry: yaml.Node, name: yaml.Node | None = None) -> Row:
    line = line_of(entry)
    if not isinstance(entry, yaml.MappingNode):
        raise FileError(line, f"expected an entry with {EXPECTED}")
    own = _own_fields(entry)
    if len(set(own)) < len(own):
        raise FileError(line, "this entry has a field twice. Put a dash before each node")
    by_heading = {str(key.value): value for key, value in fields_of(entry)}
    check_spelling(by_heading, line)
    values = {NODE: name} if name else {}
    for heading, value in by_heading.items():
        if field := field_named(heading):
            values[field] = value
    if not values:
        raise FileError(line, f"expected an entry with {EXPECTED}")
    return {field: _cell(field, value) for field, value in values.items()}


def _cell(field: str, value: yaml.Node) -> Cell:
    if not isinstance(value, yaml.ScalarNode):
        raise FileError(line_of(value), f"the {field} must be one value, not a list or a map")
    return Cell("" if is_null(value) else trimmed(value.value), line_of(value))
