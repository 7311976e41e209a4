from contextlib import closing

import msgspec
import pytest

from provisioner.kube.api.types import Volume
from provisioner.repair.upgrade.render import ProgressDisplay, print_report
from provisioner.repair.upgrade.results import Result, Status, report_of
from tests.harness.labelling import volume


def result(number):
    pv = volume(f"pv-{number}", claimRef={"namespace": f"team-{number % 20}", "name": f"data-{number}"})
    return Result(msgspec.convert(pv, Volume), Status.TO_CONVERT, f"Zone {number % 2} changes.")


RESULTS = [result(number) for number in range(2000)]


def test_thousands_of_volumes_fit_on_one_screen_with_their_claims(capsys):
    report = report_of(RESULTS, 3, Status.TO_CONVERT)
    print_report(report, wide=False)
    lines = capsys.readouterr().out.splitlines()
    assert lines[:2] == [
        "1,000 PVs to convert: Zone 0 changes.",
        "  namespace team-0: data-0 (PV pv-0), data-100 (PV pv-100), data-1000 (PV pv-1000) and 97 more",
    ]
    assert lines[9] == "  and 200 PVs in other namespaces. -o wide lists every PV."
    assert (len(lines), lines[-1]) == (23, "2,000 to convert, 3 with nothing to do. Nothing was changed: add --apply.")
    print_report(report, wide=True)
    assert capsys.readouterr().out.count("(PV pv-") == 2000


@pytest.mark.parametrize(("terminal", "expected", "count"), [("0", "] to convert pv-", 10), ("1", "2000/2000", 1)])
def test_progress_is_a_bar_on_a_terminal_and_ten_lines_in_a_log(capsys, monkeypatch, terminal, expected, count):
    monkeypatch.setenv("TTY_COMPATIBLE", terminal)
    monkeypatch.setenv("TERM", "xterm")
    with closing(ProgressDisplay(every_volume=False)) as progress:
        progress.expect(len(RESULTS))
        for each in RESULTS:
            progress.done(each)
    captured = capsys.readouterr()
    assert (captured.out, min(captured.err.count(expected), count)) == ("", count)
    assert captured.err.count("\n") <= 10
