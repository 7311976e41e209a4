"""The files that `make release` has put into dist/."""

import hashlib
import subprocess
import sys
import tarfile
import venv
import zipfile

from hack.release import CHECKOUT, CHECKSUMS, DIST
from provisioner import __version__
from tests.harness.demo import assert_nothing_is_left, assert_the_story_is_told, start_demo
from tests.harness.manifests import WHEELS

WHEEL = f"csi_provisioner-{__version__}-py3-none-any.whl"
SOURCE = f"csi_provisioner-{__version__}"


def committed(*folders):
    return set(subprocess.check_output(["git", "ls-files", *folders], cwd=CHECKOUT, text=True).splitlines())


def in_the_wheel():
    with zipfile.ZipFile(DIST / WHEEL) as wheel:
        return {name: wheel.read(name) for name in wheel.namelist()}


def in_the_source_archive():
    with tarfile.open(DIST / f"{SOURCE}.tar.gz") as archive:
        files = [member for member in archive if member.isfile()]
        return {file.name.removeprefix(f"{SOURCE}/"): archive.extractfile(file).read() for file in files}


def test_every_file_has_its_checksum():
    listed = {name: digest for digest, name in map(str.split, (DIST / CHECKSUMS).read_text().splitlines())}
    files = [file for file in DIST.rglob("*") if file.is_file() and file.name != CHECKSUMS]
    assert listed == {str(file.relative_to(DIST)): hashlib.sha256(file.read_bytes()).hexdigest() for file in files}
    assert {WHEEL, f"{SOURCE}.tar.gz", "manifests/swap-patch.yaml"} <= listed.keys()


def test_the_source_archive_holds_every_committed_file():
    assert committed() - in_the_source_archive().keys() == set()


def test_the_wheel_holds_the_files_of_both_packages_and_no_others():
    names = {name.replace("csi_provisioner_drivers/", "drivers/") for name in in_the_wheel()}
    assert {name for name in names if ".dist-info/" not in name} == committed("provisioner", "drivers")


def test_no_file_names_the_folder_in_which_it_was_built():
    manifests = {file.name: file.read_bytes() for file in (DIST / "manifests").iterdir()}
    contents = [*manifests.items(), *in_the_wheel().items(), *in_the_source_archive().items()]
    folder = f"{CHECKOUT}/".encode()
    # A checkout may lie in a folder, such as /src, that a committed file happens to name.
    assert {name for name, content in contents if folder in content} - committed() == set()


def test_the_wheel_installs_outside_the_checkout_and_its_demo_tells_the_story(workspace, tmp_path):
    venv.create(tmp_path, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", tmp_path / "bin/python"]
    offline = ["--no-index", "--find-links", WHEELS]
    subprocess.run([*pip, "install", "--quiet", "--no-compile", *offline, DIST / WHEEL], check=True)

    demo = start_demo(workspace, command=[tmp_path / "bin/csi-provisioner"], PYTHONPATH="")
    assert demo.wait(180) == 0
    assert_the_story_is_told(demo.log, "topology.mock.csi.example.com/zone")
    assert_nothing_is_left(demo)
