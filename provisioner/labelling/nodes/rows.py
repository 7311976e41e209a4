"""An inventory's rows and the names of their fields, whether the file is CSV or YAML."""

import re
from collections.abc import Collection
from difflib import get_close_matches
from typing import NamedTuple

from provisioner.labelling.nodes.labels import HOST, RACK
from provisioner.textfiles import FileError

NODE = "node"
EXPECTED = "the fields node, physical-host and rack"
_FIELDS = {"node": NODE, "physicalhost": HOST, "rack": RACK}
_HEADING_SHOWN = 100  # Characters.


class Cell(NamedTuple):
    text: str
    line: int


Row = dict[str, Cell]  # By field.


def field_named(heading: str) -> str | None:
    """Letter case, spaces and punctuation do not matter."""
    return _FIELDS.get(re.sub(r"[\W_]", "", heading).lower())


def trimmed(text: str) -> str:
    """Text that was copied from a web page may end in a zero-width space."""
    return text.strip().strip("\u200b").strip()


def check_spelling(headings: Collection[str], line: int) -> None:
    """Other fields are skipped, but not one that seems to stand for a field that is missing."""
    unknown = [heading[:_HEADING_SHOWN] for heading in headings if not field_named(heading)]
    for missing in sorted({HOST, RACK}.difference(map(field_named, headings))):
        for heading in unknown:
            shares_a_word = not set(missing.split("-")).isdisjoint(re.findall("[a-z]+", heading.lower()))
            if shares_a_word or get_close_matches(heading.lower(), [missing], cutoff=0.75):
                raise FileError(line, f"there is a field {heading!r}, but no {missing}. Rename it")
