from contextlib import closing

import pytest

from provisioner.repair.swap.outcomes import ClaimChange, Outcome, Report, Status
from provisioner.repair.swap.render import ProgressDisplay, print_report

CHANGE = ClaimChange("data", "pv", ["a"], "b", "fast", "slow")


def test_the_plan_says_from_where_to_where_what_stops_and_what_is_kept(capsys):
    print_report(Report(True, False, [Outcome(Status.PLANNED, "shop", [CHANGE], ["db-0"])], []))
    assert capsys.readouterr().out.splitlines() == [
        "Planned: claim data in namespace shop",
        "  data: from zone a to zone b, and from class fast to class slow",
        "  Stops pod db-0, by eviction.",
        "  Keeps each old disk, as a Released PV with the policy Retain.",
        "",
        "1 claim planned. Nothing was changed: add --apply.",
    ]


@pytest.mark.parametrize("terminal", ["0", "1"])
def test_progress_names_each_claim_and_a_drivers_words_stay_text(capsys, monkeypatch, terminal):
    monkeypatch.setenv("TTY_COMPATIBLE", terminal)
    monkeypatch.setenv("TERM", "xterm")
    with closing(ProgressDisplay()) as progress:
        progress.expect(1)
        progress.step(Outcome(Status.PLANNED, "shop", [CHANGE]), "[red]full\x1b]0;x")
    captured = capsys.readouterr()
    assert (captured.out, r"shop/data: [red]full\x1b]0;x" in captured.err) == ("", True)


def test_the_longest_downtime_is_rounded_up(capsys):
    print_report(Report(True, True, [Outcome(Status.DONE, "shop", [CHANGE], downtime_seconds=0.4)], []))
    assert "The pods were down for at most 1 s." in capsys.readouterr().out
