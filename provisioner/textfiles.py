"""Reads the text files that people hand us: bytes to text, and YAML within stated limits."""

import codecs
import json
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

import yaml

MAX_DEPTH = 100
MAX_ALIASED_VALUES = 1_000_000  # What all the aliases of one file may stand for, together.
TOO_DEEP = f"it is nested deeper than the limit of {MAX_DEPTH} levels"
_NULL = "tag:yaml.org,2002:null"


class FileError(Exception):
    """What is wrong with a file, and on which line. The caller adds the file's name."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(cause)
        self.line = line


def text_of(content: bytes) -> str:
    """Files that were joined with `copy` end in an end-of-file character, and others in padding."""
    return "".join(decoded(iter([content]))).rstrip("\0\x1a")


def decoded(pieces: Iterator[bytes]) -> Iterator[str]:
    """From UTF-8, UTF-16 or UTF-32, with or without byte order marks, which joined files have in the middle too.

    Every field that we judge is ASCII, so a comment in a legacy encoding does no harm.
    """
    head = next(pieces, b"")
    texts = codecs.iterdecode(chain([head], pieces), json.detect_encoding(head.rstrip(b"\0")), errors="replace")
    return (text.replace("\ufeff", "") for text in texts)


def yaml_documents(text: str) -> Iterator[yaml.Node]:
    """Each document that is not empty. Raises FileError.

    They come as PyYAML's nodes, which know their line and keep each scalar as it was typed. So `zone: 01` and
    `country: no` mean what their author meant.
    """
    try:
        for document in yaml.compose_all(text, _BoundedLoader):
            if not is_null(document):
                yield document
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(text, error) from None
    except yaml.reader.ReaderError as error:
        line = text.encode().count(b"\n", 0, error.position) + 1
        raise FileError(line, f"it is not a text file: {error.reason}") from None


def is_null(node: yaml.Node) -> bool:
    return node.tag == _NULL


def line_of(node: yaml.Node, path: Sequence[str | int] = ()) -> int:
    """The line of the key or item at `path` below the node, or else of the nearest one above it."""
    start = node
    children: dict[str | int, tuple[yaml.Node, yaml.Node]]
    for step in path:
        if isinstance(node, yaml.MappingNode):
            children = {key.value: (key, value) for key, value in node.value if isinstance(key, yaml.ScalarNode)}
        elif isinstance(node, yaml.SequenceNode):
            children = {number: (item, item) for number, item in enumerate(node.value)}
        else:
            break
        if step not in children:
            break
        start, node = children[step]
    return int(start.start_mark.line) + 1


def fields_of(mapping: yaml.MappingNode) -> list[tuple[yaml.Node, yaml.Node]]:
    """Its keys and values, after those that it merges in with `<<`. Raises FileError."""
    try:
        yaml.constructor.SafeConstructor().flatten_mapping(mapping)
    except yaml.constructor.ConstructorError:
        raise FileError(line_of(mapping), "<< needs a mapping, or a list of them") from None
    return list(mapping.value)


class _BoundedLoader(yaml.composer.Composer, yaml.CSafeLoader):
    """PyYAML's C parser and its composer, which has no limits of its own.

    Without them, deep nesting overflows the stack, and a few aliases can stand for billions of values.
    """

    def __init__(self, text: str) -> None:
        yaml.CSafeLoader.__init__(self, text)
        yaml.composer.Composer.__init__(self)
        self._depth = 0
        self._values = 0
        self._aliased_values = 0
        self._anchored: dict[str, tuple[yaml.Node, int]] = {}  # Each complete node, and how many values it holds.

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event: Any = self.peek_event()
        line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            self.get_event()
            return self._resolve_alias(str(event.anchor), line)
        if self._depth >= MAX_DEPTH and isinstance(event, yaml.CollectionStartEvent):
            raise FileError(line, TOO_DEEP)
        values_before = self._values
        self._values += 1
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if event.anchor:
            del self.anchors[event.anchor]  # YAML lets an anchor be defined again, which the composer would refuse.
            self._anchored[event.anchor] = node, self._values - values_before
        return node

    def _resolve_alias(self, anchor: str, line: int) -> yaml.Node:
        if anchor not in self._anchored:
            raise FileError(line, f"the alias *{anchor:.60} has no complete anchor before it")
        node, size = self._anchored[anchor]
        self._values += size
        self._aliased_values += size
        if self._aliased_values > MAX_ALIASED_VALUES:
            raise FileError(line, f"its aliases stand for more than the limit of {MAX_ALIASED_VALUES:,} values")
        return node


def _syntax_error(text: str, error: yaml.MarkedYAMLError) -> FileError:
    """PyYAML's complaint, in plainer words where the mistake is a common one."""
    mark = error.problem_mark or error.context_mark
    lines = text.rstrip().split("\n")
    line = min(mark.line + 1 if mark else 1, len(lines))
    problem = str(error.problem)
    if lines[line - 1].lstrip(" ").startswith("\t"):
        return FileError(line, "a tab is used to indent. YAML allows only spaces there")
    if mark and "cannot start any token" in problem:
        character = lines[line - 1][mark.column :][:1]
        return FileError(line, f"YAML allows no {character!r} here. Remove it, or quote the value")
    if "mapping values are not allowed" in problem:
        return FileError(
            line, "this colon does not follow a key. Check this line and the one above, or quote the value"
        )
    if "nesting depth" in problem:  # Some releases of libyaml meet a limit of their own while they look ahead.
        return FileError(line, TOO_DEEP)
    if error.context and error.context_mark:
        problem += f" ({error.context} from line {error.context_mark.line + 1})"
    return FileError(line, problem)
