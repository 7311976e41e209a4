"""What would go wrong only in a wheel or a release. The other tests run on the checkout, where every file is there."""

import os
import re
import subprocess
import tomllib
from pathlib import Path

import pytest

from provisioner import __version__

ROOT = Path(__file__).parents[2]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
PACKAGES = {name: ROOT / folder for name, folder in PYPROJECT["tool"]["setuptools"]["package-dir"].items()}
FILES = [
    file
    for folder in PACKAGES.values()
    for file in folder.rglob("[!.]*")
    if file.is_file() and file.parent.name != "__pycache__"
]


def test_the_packages_hold_only_files_that_setuptools_takes_unasked():
    """A data file needs `package-data` in pyproject.toml, and then a place in this test."""
    assert ROOT / "provisioner/py.typed" in FILES
    assert [file for file in FILES if file.suffix not in (".py", ".pyi") and file.name != "py.typed"] == []
    assert [file for file in FILES if not file.with_name("__init__.py").exists()] == []


def test_no_module_imports_a_folder_that_only_the_checkout_has():
    folders = {folder.name for folder in ROOT.iterdir() if folder.is_dir()} - PACKAGES.keys()
    assert {"drivers", "hack", "tests"} <= folders
    imported = re.compile(r"^ *(?:from|import) (\w+)(?:\.|$| import | as )", re.MULTILINE)
    assert [file for file in FILES if folders.intersection(imported.findall(file.read_text()))] == []


@pytest.mark.parametrize("entry_point", PYPROJECT["project"]["scripts"].values())
def test_each_script_is_a_function_of_an_installed_package(entry_point):
    module, function = entry_point.split(":")
    package, *path = module.split(".")
    assert f"\ndef {function}(" in PACKAGES[package].joinpath(*path).with_suffix(".py").read_text()


def test_the_manifests_and_the_manual_name_this_version_of_the_image():
    files = [*(ROOT / "deploy").rglob("*.yaml"), *(ROOT / "docs").glob("*.md"), ROOT / "README.md"]
    image_tag = re.compile(r"(?:csi-provisioner:|image\.tag=)(\d[\w.-]*\w)")  # The Go sidecar's tags begin with v.
    named = {(file.name, tag) for file in files for tag in image_tag.findall(file.read_text())}
    assert ("deployment.yaml", __version__) in named
    assert {(name, tag) for name, tag in named if tag not in (__version__, f"{__version__}-ebs")} == set()


def test_make_tags_and_labels_the_image_with_this_version():
    command = subprocess.check_output(
        ["make", "--dry-run", "image"], cwd=ROOT, env={"PATH": os.environ["PATH"]}, text=True
    )
    assert f"--tag 'csi-provisioner:{__version__}'" in command
    assert f"--build-arg VERSION={__version__} " in command
    assert 'org.opencontainers.image.version="${VERSION}"' in (ROOT / "deploy/Containerfile").read_text()


def test_the_changelog_begins_with_this_version():
    assert re.findall(r"^## (\d.*)$", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[0] == __version__
