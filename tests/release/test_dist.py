"""The files that `make release` has put into dist/."""

import hashlib
import subprocess
import sys
import venv

from hack.release import CHECKSUMS, DIST
from provisioner import __version__
from tests.harness.demo import assert_nothing_is_left, assert_the_story_is_told, start_demo
from tests.harness.manifests import WHEELS

WHEEL = f"csi_provisioner-{__version__}-py3-none-any.whl"


def test_every_file_has_its_checksum():
    listed = {name: digest for digest, name in map(str.split, (DIST / CHECKSUMS).read_text().splitlines())}
    files = [file for file in DIST.rglob("*") if file.is_file() and file.name != CHECKSUMS]
    assert listed == {str(file.relative_to(DIST)): hashlib.sha256(file.read_bytes()).hexdigest() for file in files}
    assert {WHEEL, f"csi_provisioner-{__version__}.tar.gz", "manifests/swap-patch.yaml"} <= listed.keys()


def test_the_wheel_installs_outside_the_checkout_and_its_demo_tells_the_story(workspace, tmp_path):
    venv.create(tmp_path, symlinks=True)
    pip = [sys.executable, "-m", "pip", "--python", tmp_path / "bin/python"]
    offline = ["--no-index", "--find-links", WHEELS]
    subprocess.run([*pip, "install", "--quiet", "--no-compile", *offline, DIST / WHEEL], check=True)

    demo = start_demo(workspace, command=[tmp_path / "bin/csi-provisioner"], PYTHONPATH="")
    assert demo.wait(180) == 0
    assert_the_story_is_told(demo.log, "topology.mock.csi.example.com/zone")
    assert_nothing_is_left(demo)
