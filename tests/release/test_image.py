"""The Containerfile's build stage, run outside a container, on the files that it copies."""

import json
import os
import shutil
import subprocess
import sys
from importlib.util import cache_from_source
from pathlib import Path

import pytest

from provisioner import __version__
from tests.harness.manifests import DEPLOY, ROOT, WHEELS

PREFIX = "/opt/csi-provisioner"


def instructions(stage, word):
    text = (DEPLOY / "Containerfile").read_text().replace("\\\n", "").split("\nFROM ")[stage]
    return [line.removeprefix(f"{word} ") for line in text.splitlines() if line.startswith(f"{word} ")]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A folder that stands for the image's `/`."""
    root, source = tmp_path_factory.mktemp("image"), tmp_path_factory.mktemp("source")
    for *names, target in map(str.split, instructions(1, "COPY")):
        for name in names:
            if (ROOT / name).is_dir():
                shutil.copytree(ROOT / name, source / target, ignore=shutil.ignore_patterns("__pycache__"))
            else:
                shutil.copy(ROOT / name, source / target)
    [install] = instructions(1, "RUN")
    # The other half of this RUN compiles the standard library, which here is not ours to write to.
    link = instructions(2, "RUN")[0].split("&&")[1]
    offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(WHEELS), "PATH": f"{sys.prefix}/bin:{os.environ['PATH']}"}
    for step in (install, link):
        relocated = step.replace(" /", f" {root}/")
        run = subprocess.run(
            ["sh", "-c", relocated], cwd=source, env=os.environ | offline, capture_output=True, text=True
        )
        assert run.returncode == 0, run.stdout + run.stderr
    shutil.rmtree(source)
    return root


def test_the_entry_point_and_the_mock_driver_run_with_an_empty_environment(root):
    [entry_point] = json.loads(instructions(2, "ENTRYPOINT")[0])
    assert entry_point == "/csi-provisioner"
    assert __version__ in subprocess.check_output([f"{root}{entry_point}", "--version"], env={}, cwd=root, text=True)
    assert "--endpoint" in subprocess.check_output(
        [f"{root}{PREFIX}/bin/csi-mock-driver", "-h"], env={}, cwd=root, text=True
    )


def test_every_module_is_installed_with_its_bytecode(root):
    [site] = Path(f"{root}{PREFIX}").glob("lib/python*/site-packages")
    for package, installed in (("provisioner", "provisioner"), ("drivers", "csi_provisioner_drivers")):
        sources = {file.relative_to(ROOT / package) for file in (ROOT / package).rglob("*.py")}
        assert {file.relative_to(site / installed) for file in (site / installed).rglob("*.py")} == sources
    uncompiled = {file for file in site.rglob("*.py") if not Path(cache_from_source(file)).exists()}
    assert {file.parent for file in uncompiled} == {site / "kubernetes/client/api", site / "kubernetes/client/models"}

    # What a pod with a kubeconfig loads is all there, and compiled.
    script = "import sys, kubernetes.config; print(*(getattr(m, '__file__', '') for m in sys.modules.values()))"
    loaded = subprocess.check_output([f"{root}{PREFIX}/bin/python", "-B", "-c", script], env={}, cwd=root, text=True)
    assert not uncompiled & set(map(Path, loaded.split()))


def test_the_image_holds_no_installer_and_nothing_that_only_the_demo_needs(root):
    installed = {folder.name for folder in Path(f"{root}{PREFIX}").glob("lib/python*/site-packages/*")}
    assert "grpc" in installed
    assert not installed & {"pip", "rattler", "moto", "boto3"}
