"""The benchmark's arithmetic, plan and output. Its measurements are checked by running it."""

from xml.etree import ElementTree

import pytest

from hack.bench import BenchError, chart, dumps, tables
from hack.bench.__main__ import main
from hack.bench.measurements import relisted, sustained_rate, traffic
from hack.bench.results import CPU, OURS, PEAK, PEER, Results, Section, load, rounded
from hack.bench.runner import turns
from hack.bench.scenarios import QUICK, SCENARIOS, Scale, command_trials_for, trials_for
from provisioner.devcluster.plane import AuditedRequest
from tests.unit.diagnose.running import run


def section(title, figure, ours, peer=(), grown_from=""):
    made = Section(title, "a machine", grown_from)
    for who, values in ((OURS, ours), (PEER, peer)):
        for value in values:
            made.add(who, {figure: value})
    return made


def rows(text):
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in text.splitlines() if line[:1] == "|"]


def request(verb, resource, status=200):
    return AuditedRequest(verb, resource, "", status, "")


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (0, "0"),
        (-0.0001, "0"),
        (0.0123, "0.012"),
        (1.5, "1.50"),
        (9.999, "10.0"),
        (-42.26, "-42.3"),
        (30123.4, "30,123"),
    ],
)
def test_figures_are_rounded_to_three_digits(value, text):
    assert rounded(value) == text


def test_a_rate_limiters_first_burst_does_not_count_as_throughput():
    assert sustained_rate([0.0] * 100 + [n / 50 for n in range(1, 251)]) == pytest.approx(50)
    with pytest.raises(BenchError, match="too few"):
        sustained_rate([1.0])


def test_a_refused_write_counts_as_a_request_but_not_as_written():
    seen = [request("create", "events", 201), request("create", "events", 429), request("update", "leases")]
    assert traffic([*seen, request("get", "leases")], claims=2) == {
        "API requests per claim": 2,
        "Journal writes per claim": 0.5,
        "Events written per claim": 0.5,
    }


def test_a_relist_counts_only_once_a_watch_follows_a_list():
    watch, listing = request("watch", "nodes"), request("list", "nodes")
    assert relisted([watch, listing, listing, watch], "nodes")
    assert not relisted([watch, watch], "nodes")
    assert not relisted([watch, listing], "nodes")
    assert not relisted([request("list", "nodes", 429), watch], "nodes")
    assert not relisted([listing, watch], "csinodes")


@pytest.mark.parametrize("scale", [Scale(), QUICK])
def test_a_shared_cluster_never_has_to_shrink(scale):
    sizes = [trial.size for trial in trials_for(dict.fromkeys(SCENARIOS, 1), scale)]
    assert sizes == sorted(sizes, key=lambda size: size.volumes)
    assert len({size for size in sizes if not size.volumes}) == 1


def test_every_scenario_measures_something_and_a_shared_trial_is_made_once():
    assert all(trials_for({name: 1}, QUICK) or command_trials_for({name: 1}, QUICK) for name in SCENARIOS)
    planned = [(trial.key, trial.rounds) for trial in trials_for({"growth": 1, "large": 3}, Scale())]
    assert planned == [("few", 1), ("many", 1), ("tenth", 1), ("large", 3)]


def test_the_read_only_commands_give_the_answers_that_their_scenarios_expect(capsys):
    assert main(["explain", "compare", "--quick", "--nodes=20"]) == 0
    ratios = {"CPU of explain -A ÷ json.load", "Peak memory of volumes ÷ the dump", "CPU of plan, 20 ÷ 10 nodes"}
    assert {*ratios, "compare, s"} <= {row[0] for row in rows(capsys.readouterr().out)}


@pytest.mark.parametrize("form", dumps.FORMS)
def test_each_form_of_the_dump_gives_the_same_answer(tmp_path, form):
    dumps.FORMS[form](file := tmp_path / "dump.json", 20)
    assert "8 are stuck, with 4 causes" in run("explain", "-A", "-f", file).out


def test_the_sidecars_take_turns_to_go_first():
    large, relist = trials_for({"large": 3, "relist": 2}, QUICK)
    commands = {OURS: [], PEER: []}
    assert turns(large, commands) == [OURS, PEER, PEER, OURS, OURS, PEER]
    assert turns(relist, commands) == [OURS, OURS]


def test_a_table_gives_medians_with_their_spread_and_their_ratio():
    results = Results({"small": section("30 nodes", PEAK, [50, 70, 51], [100, 102, 200])}, "Go")
    header, _, row = rows(tables.markdown(results))
    assert header == ["Figure (3 runs)", "csi-provisioner", "Go", "Ratio"]
    assert row == [PEAK, "51 (50 to 70)", "102 (100 to 200)", "0.50"]


def test_nothing_is_divided_by_a_peers_zero():
    assert rows(tables.markdown(Results({"small": section("30 nodes", CPU, [1], [0])})))[-1] == [CPU, "1", "0", ""]


def test_growth_is_the_larger_size_over_the_smaller():
    sections = {"a": section("few", CPU, [2]), "b": section("many", CPU, [3], grown_from="a")}
    assert rows(tables.markdown(Results(sections)))[-1] == [f"csi-provisioner: {CPU}", "2", "3", "1.50"]


def test_a_later_file_replaces_a_section_and_never_mixes_with_it(tmp_path):
    files = [tmp_path / "first.json", tmp_path / "second.json"]
    Results({"small": section("s", CPU, [1]), "large": section("l", CPU, [2])}, "Go").save(files[0])
    Results({"small": section("s", CPU, [3])}).save(files[1])
    merged = load(files)
    assert {key: found.of(OURS, CPU) for key, found in merged.sections.items()} == {"small": [3], "large": [2]}
    assert merged.peer_name == "Go"


def test_bars_of_one_figure_share_a_scale_and_names_stay_text():
    sections = {"small": section("30 nodes", PEAK, [50], [100]), "large": section("5,000 nodes", PEAK, [75], [400])}
    drawing = ElementTree.fromstring(chart.svg(Results(sections, "<Go & co>")))
    _, _, *bars = (float(box.get("width")) for box in drawing.findall("{*}rect"))
    assert [400 * bar / max(bars) for bar in bars] == pytest.approx([50, 100, 75, 400], abs=0.2)
    assert {"<Go & co>", "400 MiB"} <= {text.text for text in drawing.findall("{*}text")}


@pytest.mark.parametrize("content", [b"", b"{}", b"\xff\xfe", None])
def test_a_file_that_is_no_result_is_named(tmp_path, capsys, content):
    file = tmp_path / "results.json"
    if content is not None:
        file.write_bytes(content)
    assert main(["--load", str(file)]) == 2
    assert f"Cannot read {file}" in capsys.readouterr().err
