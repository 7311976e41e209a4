import os
import shlex
import subprocess
import sys

import pytest
import yaml

from provisioner import __version__
from provisioner.cli.main import SUBCOMMANDS, kubectl_plugin, main, module_of
from provisioner.cli.sidecar.flags import FLAGS
from provisioner.devcluster import objects
from tests.harness import COMMAND, run_cli
from tests.unit.diagnose.running import run, saved


def test_help_lists_every_command_and_flag(capsys):
    assert main(["--timeout=1s", "--help"]) == 0
    words = {word.partition("[=")[0] for word in capsys.readouterr().out.split()}
    assert {*SUBCOMMANDS, *(f"--{flag.name}" for flag in FLAGS)} <= words


def test_help_spells_a_switch_in_the_way_that_the_sidecar_takes_it(capsys):
    assert main(["--help"]) == 0
    assert "\n  --strict-topology[=BOOL] " in capsys.readouterr().out


@pytest.mark.parametrize("command", SUBCOMMANDS)
def test_a_commands_help_fits_one_screen_and_starts_with_two_examples_that_parse(command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    ran = run(command, "--help")
    assert ran.status == 0
    assert len(ran.out.splitlines()) <= 40
    parser = module_of(command).build_parser()
    assert len(parser.examples) == 2
    above_the_flags = ran.out.partition("\n  -")[0]
    for example in parser.examples:
        assert example.command_line in above_the_flags
        parser.parse(shlex.split(example.command_line)[2:])


def test_a_commands_help_lists_its_own_flags_and_only_mentions_the_shared_ones():
    text = run("explain", "--help").out
    assert "\n  -A, --all-namespaces " in text and "\n  -n, --namespace NAME " in text
    assert "--kubeconfig, --context and --as" in text
    assert "--strict-topology" not in text


@pytest.mark.parametrize(
    ("failure", "text"), [(MemoryError(), "not enough memory"), (KeyError("spec"), "unexpected KeyError")]
)
def test_a_command_that_breaks_down_gives_no_verdict(monkeypatch, failure, text):
    def break_down(_):
        raise failure

    monkeypatch.delenv("CSI_PROVISIONER_TRACEBACK")
    monkeypatch.setattr(module_of("explain"), "main", break_down)
    ran = run("explain", "-A")
    assert (ran.status, ran.out) == (2, "")
    [line] = ran.err.splitlines()
    assert text in line


def test_a_command_whose_memory_is_limited_gives_no_verdict(tmp_path):
    nodes = [objects.named("Node", f"n{n}", metadata={"annotations": {"a": "x" * 100_000}}) for n in range(600)]
    limited = ["sh", "-c", 'ulimit -v 60000 && exec "$@"', "sh", *COMMAND]
    ended = subprocess.run([*limited, "explain", "-A", "-f", saved(tmp_path, nodes)], capture_output=True)
    assert (ended.returncode, ended.stdout) == (2, b"")


def test_an_unknown_command_ends_with_one_line(capsys):
    assert main(["explian"]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert "'explian'" in line and "explain" in line


def test_the_version_needs_no_cluster(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"csi-provisioner {__version__}\n"


def test_the_http_port_opens_before_any_heavy_import():
    script = "import sys, provisioner.cli.sidecar.start; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"grpc", "aiohttp", "yaml", "rich", "cryptography", "google.protobuf"} & set(loaded)


@pytest.fixture
def dump(tmp_path):
    return saved(tmp_path, [*objects.zonal_nodes(["a"]), objects.pod("plan") | {"apiVersion": "v1"}])


def test_flags_may_stand_before_the_command_even_with_a_commands_name_as_their_value(dump):
    before = run("--default-fstype", "demo", "--strict-topology", "-f", dump, "-o", "json", "explain", "pod", "plan")
    assert before.json == run("explain", "pod/plan", "-f", dump, "-o", "json").json


def test_yaml_output_has_the_fields_of_json_output(dump):
    as_yaml = run("explain", "pod/plan", "-f", dump, "-o", "yaml").out
    assert yaml.safe_load(as_yaml) == run("explain", "pod/plan", "-f", dump, "-o", "json").json


@pytest.mark.parametrize("output", ["text", "json"])
def test_a_reader_that_leaves_early_does_not_change_the_exit_status(dump, output):
    args = ["explain", "pod/plan", "-f", dump, "-o", output]
    reading_end, writing_end = os.pipe()
    os.close(reading_end)
    ended = subprocess.run([*COMMAND, *args], stdout=writing_end, stderr=subprocess.PIPE)
    os.close(writing_end)
    assert (ended.returncode, ended.stderr) == (run(*args).status, b"")


def test_the_kubectl_plugin_never_starts_a_sidecar(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["kubectl-csi_provisioner", "--timeout=1s"])
    assert kubectl_plugin() == 2
    assert "kubectl csi-provisioner COMMAND" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "word"), [("csi-provisioner upg", "upgrade-volumes"), ("csi-provisioner doctor --conte", "--context")]
)
def test_the_shell_can_complete_commands_and_flags(tmp_path, line, word):
    assert "csi-provisioner" in run("completion", "bash").out
    answer = tmp_path / "answer"
    asking = {
        "_ARGCOMPLETE": "1",
        "_ARGCOMPLETE_STDOUT_FILENAME": str(answer),
        "COMP_LINE": line,
        "COMP_POINT": str(len(line)),
    }
    run_cli(env=asking)
    assert answer.read_text().strip() == word
