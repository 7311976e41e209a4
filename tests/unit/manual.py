"""Reads the manual's pages, for tests that hold them to the code."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[2] / "docs"
_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def section(page, heading):
    """Up to the next heading."""
    return re.split(r"\n##+ ", (DOCS / page).read_text().split(f"# {heading}\n")[1])[0]


def blocks(text, language):
    return [body for tag, body in _BLOCK.findall(text) if tag == language]


def example(page, heading):
    """The output that a section shows, as it reads in the tests' namespace."""
    [shown] = blocks(section(page, heading), "")
    return re.sub(r"\bshop\b", "apps", shown)
