import shutil
import subprocess
import sys
from pathlib import Path

from provisioner.csi import csi_pb2

ROOT = Path(__file__).resolve().parents[3]


def check(root):
    command = [sys.executable, ROOT / "hack/generate_stubs.py", "--check", f"--root={root}"]
    return subprocess.run(command, capture_output=True, text=True)


def test_committed_stubs_match_the_proto():
    result = check(ROOT)
    assert result.returncode == 0, result.stderr


def test_check_fails_when_the_proto_changed(tmp_path):
    for folder in ("proto", "provisioner/csi", "drivers/mock"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    with (tmp_path / "proto/csi.proto").open("a") as proto:
        proto.write("message Added {}\n")
    result = check(tmp_path)
    assert result.returncode == 1
    assert "csi_pb2.py is out of date" in result.stderr


def test_every_secrets_field_is_marked_secret():
    messages = csi_pb2.DESCRIPTOR.message_types_by_name.values()
    fields = [message.fields_by_name["secrets"] for message in messages if "secrets" in message.fields_by_name]
    assert fields
    assert all(field.GetOptions().Extensions[csi_pb2.csi_secret] for field in fields)
