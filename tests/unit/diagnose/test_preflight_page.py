"""docs/preflight.md has what programs read from `doctor` and `compare`, and the flags that `doctor` advises."""

import re
from pathlib import Path

import pytest
from msgspec.structs import fields

from provisioner.diagnose.compare import reports as compare
from provisioner.diagnose.doctor import reports as doctor
from provisioner.diagnose.doctor.versions import CHANGED_DEFAULTS

PAGE = (Path(__file__).parents[3] / "docs/preflight.md").read_text()


def section(heading):
    return PAGE.partition(f"# {heading}\n")[2].partition("\n#")[0]


def json_names(report):
    return [field.encode_name for field in fields(report)]


def test_it_has_every_check_and_no_other():
    assert re.findall(r"^\| `([\w-]+)` \|", section("Findings"), re.MULTILINE) == ["check", *doctor.CHECKS]


def test_it_has_every_changed_default_with_its_flag():
    rows = re.findall(r"^\| v(\d) \|.*\| `(\S+)` \|$", section("Changed defaults"), re.MULTILINE)
    assert rows == [(str(change.since), change.old_flag) for change in CHANGED_DEFAULTS]


@pytest.mark.parametrize("answer", [doctor.Diagnosis, compare.Comparison])
def test_it_has_every_field_of_an_answer(answer):
    assert [name for name in json_names(answer) if f"`{name}`" not in section("JSON")] == []


def test_it_has_the_fields_of_every_list_of_objects():
    of_drivers = (doctor.DriverReport, doctor.KeyReport, doctor.ValueReport)
    of_doctor = (doctor.SidecarReport, *of_drivers, doctor.DiskReport, doctor.Finding)
    of_compare = (compare.VolumeDifference, compare.VolumeGroup, compare.StartAction)
    shown = [names.split(", ") for names in re.findall(r"`\[\{(.+?)\}\]`", section("JSON"))]
    assert shown == [json_names(report) for report in (*of_doctor, *of_compare)]
