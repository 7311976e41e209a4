import subprocess
import sys

from provisioner import __version__
from provisioner.cli.flags import FLAGS
from provisioner.cli.main import SUBCOMMANDS, main


def test_help_lists_every_command_and_flag(capsys):
    assert main(["--timeout=1s", "--help"]) == 0
    words = {word.partition("=")[0] for word in capsys.readouterr().out.split()}
    assert {*SUBCOMMANDS, *(f"--{flag.name}" for flag in FLAGS)} <= words


def test_an_unknown_command_ends_with_one_line(capsys):
    assert main(["explian"]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert "'explian'" in line and "explain" in line


def test_the_version_needs_no_cluster(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"csi-provisioner {__version__}\n"


def test_the_http_port_opens_before_any_heavy_import():
    script = "import sys, provisioner.cli.sidecar; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"grpc", "aiohttp", "yaml", "rich", "cryptography", "google.protobuf"} & set(loaded)
