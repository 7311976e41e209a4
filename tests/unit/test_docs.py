"""The docs name only pages, files and commands that exist, and the code names only pages that exist."""

import re
from pathlib import Path

import pytest

from provisioner.cli.main import SUBCOMMANDS

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
CODE_BLOCK = re.compile(r"^ *```.*?^ *```", re.MULTILINE | re.DOTALL)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return CODE_BLOCK.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them from the headings."""
    without_targets = re.sub(r"\]\([^)]*\)", "]", prose(page))
    headings = re.findall(r"^#+ (.+)$", without_targets, re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@each_page
def test_every_link_and_anchor_resolves(page):
    links = [link for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)) if "://" not in link]
    assert [link for link in links if not resolves(page, link)] == []


def test_every_page_and_anchor_that_code_or_a_manifest_names_exists():
    files = [ROOT / "Makefile", ROOT / "pyproject.toml"]
    for folder in (".ci", "deploy", "drivers", "hack", "proto", "provisioner", "tests"):
        files += [file for file in (ROOT / folder).rglob("*") if file.is_file() and "__pycache__" not in file.parts]
    mentions = {
        (str(file.relative_to(ROOT)), link)
        for file in files
        for link in re.findall(r"(?<![\w/])docs/[\w-]+\.\w+(?:#[\w-]+)?", file.read_text(errors="replace"))
    }
    assert "deploy/monitoring/alerts.yaml" in dict(mentions)
    assert sorted((file, link) for file, link in mentions if not resolves(ROOT / "README.md", link)) == []


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text()))
    assert {page.name for page in (ROOT / "docs").glob("*.md")} - linked == set()


@each_page
def test_every_python_file_that_is_named_exists(page):
    paths = re.findall(r"`([\w/]+/\w+\.py)`", prose(page))
    assert [path for path in paths if not any((base / path).exists() for base in (ROOT, ROOT / "provisioner"))] == []


@each_page
def test_every_command_that_is_shown_exists(page):
    shown = re.findall(r"(?:^|`|\| )csi-provisioner ([a-z][a-z-]+)(?=[ `])", page.read_text(), re.MULTILINE)
    assert set(shown) <= set(SUBCOMMANDS)
