import re
from pathlib import Path

import pytest
from msgspec.structs import asdict

from provisioner.cli import values
from provisioner.cli.parser import Parser
from provisioner.cli.sidecar.flags import FLAGS, IDLE_FLAGS, parse
from provisioner.cli.sidecar.gates import GATES, IDLE_GATES, gate_warnings
from provisioner.cli.topology_flags import add_topology_flags, policy_from
from provisioner.errors import UsageError
from provisioner.kube.election import ElectionConfig
from provisioner.sidecar.settings import request_options
from provisioner.topology.policy import Policy
from provisioner.topology.presets import PRESETS
from provisioner.volumes.naming import Naming
from provisioner.volumes.options import RequestOptions

DOCS = Path(__file__).parents[3] / "docs"


@pytest.mark.parametrize("line", ["-v=5", "--v=5", "-v 5", "--v 5", "-v5", "--v5", "-- -v=5", "-v=1 -v=5"])
def test_a_value_may_be_given_in_each_of_gos_ways_and_the_last_wins(line):
    assert parse(line.split()).v == 5


@pytest.mark.parametrize(
    ("words", "value"),
    [
        ([], False),
        (["--leader-election"], True),
        (["--leader-election=T"], True),
        (["--leader_election"], True),
        (["--leader-election", "--leader-election=0"], False),
        (["--leader-election", "true"], True),
        (["", "--leader-election", " "], True),
    ],
)
def test_a_switch_needs_no_value(words, value):
    assert parse(words).leader_election is value


@pytest.mark.parametrize(("text", "seconds"), [("1m50s", 110), ("500ms", 0.5), ("1.5h", 5400), (".5s", 0.5), ("0", 0)])
def test_durations_are_gos(text, seconds):
    assert values.duration(text) == pytest.approx(seconds)


def test_gates_maps_prefixes_and_labels_add_up():
    settings = parse(
        [
            "--feature-gates=Topology=false,HonorPVReclaimPolicy=true",
            "--feature-gates= CrossNamespaceVolumeDataSource = true,",
            "--topology-key-map=a=x,b=y",
            "--topology-key-map=c=z",
            "--topology-value-map=a:nova=2|1",
            "--topology-value-map=a:nova=3",
            "--claim-label-prefix=team,example.com/",
            "--claim-label-prefix=app",
            "--leader-election-labels=a:1,b:2",
            "--leader-election-labels=c:3",
        ]
    )
    assert (settings.gates["Topology"], settings.gates["CrossNamespaceVolumeDataSource"]) == (False, True)
    assert settings.policy.key_map == {"a": "x", "b": "y", "c": "z"}
    assert settings.policy.value_map == {"a": {"nova": ("1", "2", "3")}}
    assert settings.label_prefixes == ("team", "example.com/", "app")
    assert settings.leader_election_labels == {"a": "1", "b": "2", "c": "3"}


def test_all_alpha_turns_on_the_gates_that_are_not_named():
    gates = parse(["--feature-gates=ReleaseLeaderElectionOnExit=false,AllAlpha=true"]).gates
    assert [name for name in GATES if not gates[name]] == ["ReleaseLeaderElectionOnExit"]


def test_an_unknown_gate_that_is_off_gets_a_warning():
    gates = parse(["--feature-gates=VolumeSnapshotTopology=false,HonorPVReclaimPolicy=true,Topology=true"]).gates
    [warning] = gate_warnings(gates)
    assert "'VolumeSnapshotTopology' is unknown" in warning


@pytest.mark.parametrize(
    "line",
    ["-timeout=3s -kube-api-qps -1", "-timeout 3s --kube_api_qps=-1", "--timeout 3s --log-dir /x -kube_api_qps -1"],
)
def test_one_dash_underscores_and_negative_values_work_as_in_go(line):
    settings = parse(line.split())
    assert (settings.timeout, settings.kube_api_qps) == (3, -1)


def test_per_node_mode_turns_translation_off():
    assert parse([]).policy.writes_labels and not parse(["--node-deployment"]).policy.writes_labels


@pytest.mark.parametrize(("text", "address"), [(":8080", ("", 8080)), ("[::1]:80", ("::1", 80)), ("", None)])
def test_both_spellings_of_the_endpoint_take_an_address(text, address):
    for flag in ("--http-endpoint", "--metrics-address"):
        assert parse([flag, text]).http_endpoint == address


@pytest.mark.parametrize(
    ("line", "text"),
    [
        ("--timout=1s", "Did you mean --timeout?"),
        ("--time=1s", "Unknown flag --time."),
        ("-n shop", "Unknown flag -n."),
        ("-time_out=1s", "Unknown flag -time_out. Did you mean --timeout?"),
        ("--leader-election yes", "Unexpected argument 'yes'"),
        ("--timeout", "--timeout: expected one argument"),
        ("--timeout=30", "a duration with a unit"),
        ("--timeout=-1s", "a duration with a unit"),
        ("--timeout=0s", "above zero"),
        ("--strict-topology false", "Write --strict-topology=false"),
        ("--strict-topology=yes", "true or false"),
        ("--worker-threads=0", "from 1 up"),
        ("--volume-name-uuid-length=33", "from -1 to 32"),
        ("--kube-api-qps=nan", "a number"),
        ("--feature-gates=Topologie=true", "one of Topology"),
        ("--feature-gates=Topology", "true or false"),
        ("--http-endpoint=8080", "HOST:PORT"),
        ("--http-endpoint=:1 --metrics-address=:2", "only one of"),
        ("--metrics-path=metrics", "start with a slash"),
        ("--leader-election --leader-election-renew-deadline=15s", "shorter than"),
        ("--claim-annotation-prefix=", "the start of a key"),
        ("--topology-key-map=zone", "CSI_KEY=LABEL"),
        ("--topology-key-map=a=x,a=y", "both x and y"),
        ("--topology-value-map=a:nova=", "CSI_KEY:CSI_VALUE=V1|V2"),
        ("--node-deployment --topology-key-map=a=x", "cannot go with --node-deployment"),
    ],
)
def test_a_wrong_command_line_is_told_what_is_expected(line, text):
    with pytest.raises(UsageError, match=re.escape(text)):
        parse(line.split())


@pytest.mark.parametrize(
    "line", ["", "--strict-topology --immediate-topology=false --topology-key-map=a=b --topology-value-map a:1=2|3"]
)
def test_subcommands_read_the_topology_flags_as_the_sidecar_does(line):
    parser = Parser("test")
    add_topology_flags(parser)
    assert asdict(policy_from(vars(parser.parse(line.split())))) == asdict(parse(line.split()).policy)


def test_the_manual_has_every_flag_and_gate_with_its_default_and_no_other():
    page = (DOCS / "flags.md").read_text()
    assert dict(re.findall(r"^\| `--([\w-]+)` \|(?: `(.*?)`)? \|", page, re.M)) == {f.name: f.default for f in FLAGS}
    gates = re.findall(r"^\| `([A-Z][a-z]\w+)` \| `(\w+)` \|", page, re.M)
    assert {name: values.boolean(value) for name, value in gates} == GATES
    differences = (DOCS / "differences.md").read_text()
    idle = (*(f"--{flag.name}" for flag in IDLE_FLAGS), *IDLE_GATES)
    assert [name for name in idle if f"`{name}`" not in differences] == []


def test_the_manual_says_of_each_flag_what_the_help_says():
    """It may add links and further sentences."""
    rows = dict(re.findall(r"^\| `--([\w-]+)` \|.*?\| (.*) \|$", (DOCS / "flags.md").read_text(), re.M))
    plain = {name: re.sub(r"\]\(.*?\)|[\[`\\]", "", row) + "." for name, row in rows.items()}
    assert [(flag.help, plain[flag.name]) for flag in FLAGS if not plain[flag.name].startswith(flag.help)] == []
    assert {name for name, row in rows.items() if "Can be repeated" in row} == {f.name for f in FLAGS if f.repeatable}


def test_the_defaults_of_the_pure_layers_are_those_of_the_flags():
    settings = parse([])
    assert asdict(settings.policy) == asdict(Policy())
    assert settings.naming == Naming()
    capabilities = frozenset({"VOLUME_ACCESSIBILITY_CONSTRAINTS"})
    assert request_options(settings, "driver", capabilities) == RequestOptions(
        driver="driver", capabilities=capabilities
    )
    lease = ElectionConfig(namespace="csi", name="driver", identity="pod")
    assert lease.duration == settings.leader_election_lease_duration
    assert lease.renew_deadline == settings.leader_election_renew_deadline
    assert lease.retry_period == settings.leader_election_retry_period


def test_the_manual_has_every_preset():
    page = (DOCS / "topology.md").read_text()
    rows = re.findall(r"^\| `(\S+)` \| `(\S+)` \| `(topology\.kubernetes\.io/\w+)` \|$", page, re.M)
    assert {driver: {key: label} for driver, key, label in rows} == PRESETS
