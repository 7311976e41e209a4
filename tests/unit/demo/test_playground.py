"""The files that `demo --keep` writes for the user."""

import json
import subprocess

import pytest

from provisioner import __version__
from provisioner.demo import playground
from provisioner.errors import UsageError


def program(file, output):
    file.parent.mkdir(exist_ok=True)
    file.write_text(f"#!/bin/sh\necho {output}\n")
    file.chmod(0o755)
    return file


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The user's PATH is `own`, which starts empty, and the demo's folder has a space in its name."""
    monkeypatch.setenv("PATH", str(tmp_path / "own"))
    monkeypatch.setattr(playground.programs, "kubectl", lambda: program(tmp_path / "cache/kubectl", "fetched"))
    (tmp_path / "the demo").mkdir()
    return tmp_path / "the demo"


def in_a_shell(folder, command):
    settings = playground.write_shell_settings(folder, folder / "kubeconfig")
    return subprocess.check_output(["/bin/sh", "-c", f'. "$0" && {command}', settings], text=True).splitlines()


def test_a_shell_gets_the_cluster_this_installation_and_a_kubectl(folder):
    lines = in_a_shell(folder, "/bin/sh -c 'echo $KUBECONFIG' && csi-provisioner --version && kubectl")
    assert lines == [str(folder / "kubeconfig"), f"csi-provisioner {__version__}", "fetched"]


def test_a_user_who_has_a_kubectl_keeps_it(folder, tmp_path):
    program(tmp_path / "own/kubectl", "own")
    assert in_a_shell(folder, "kubectl") == ["own"]


def test_the_demo_goes_on_if_no_kubectl_can_be_fetched(folder, monkeypatch, capsys):
    def offline():
        raise UsageError("Cannot fetch.")

    monkeypatch.setattr(playground.programs, "kubectl", offline)
    assert in_a_shell(folder, "command -v kubectl || echo absent") == ["absent"]
    assert capsys.readouterr().err == "The demo goes on without kubectl. Cannot fetch.\n"


def test_the_claim_is_a_whole_manifest_that_can_be_created_twice(tmp_path):
    claim = json.loads(playground.write_claim(tmp_path).read_text())
    assert (claim["apiVersion"], claim["kind"]) == ("v1", "PersistentVolumeClaim")
    assert "generateName" in claim["metadata"] and "name" not in claim["metadata"]
