"""The pages on diagnosing and repairing: their commands parse, their remedies keep data, and their JSON is whole."""

import re
import shlex

import msgspec
import pytest

from provisioner.cli.main import module_of
from provisioner.devcluster import objects
from provisioner.diagnose.explain.reports import Triage
from provisioner.diagnose.inventory.reports import Inventory
from provisioner.diagnose.plan.reports import Plan
from provisioner.repair.swap.outcomes import Report
from provisioner.repair.swap.render import print_report
from provisioner.repair.upgrade.results import UpgradeReport
from tests.unit.manual import DOCS, blocks, example
from tests.unit.repair.scenes import database, plan_move

PAGES = ["recipes.md", "diagnose.md", "repair.md", "labelling.md"]


def scripts(page):
    return blocks((DOCS / page).read_text(), "sh")


@pytest.mark.parametrize("page", PAGES)
def test_every_command_that_is_shown_parses(page):
    lines = re.findall(r"(?:^ *|\| )csi-provisioner ([^>&\n]+)", "".join(scripts(page)), re.MULTILINE)
    assert lines
    for line in lines:
        command, *words = shlex.split(line, comments=True)
        module_of(command).build_parser().parse_args(words)


@pytest.mark.parametrize("page", ["recipes.md", "repair.md"])
def test_steps_that_delete_an_object_begin_with_setting_retain(page):
    deleting = [script for script in scripts(page) if "kubectl delete" in script]
    assert deleting
    assert [script for script in deleting if not re.match(r'kubectl patch pv .*"Retain"', script)] == []


def names_in(schema):
    """Of fields, and of the values that an enumeration has."""
    if isinstance(schema, dict):
        yield from schema.get("properties", ())
        yield from schema.get("enum", ())
        schema = list(schema.values())
    for part in schema if isinstance(schema, list) else ():
        yield from names_in(part)


@pytest.mark.parametrize(
    ("page", "answers"), [("diagnose.md", [Triage, Plan, Inventory]), ("repair.md", [Report, UpgradeReport])]
)
def test_every_field_and_state_of_the_json_is_documented(page, answers):
    quoted = re.findall(r"(?<!`)`([^`\n]+)`", (DOCS / page).read_text())
    documented = {name.strip("[]{} ") for text in quoted for name in text.split(",")}
    schemas = [msgspec.json.schema(answer, schema_hook=lambda _: {"type": "object"}) for answer in answers]
    names = set(names_in(schemas))
    assert "ok" in names
    assert names - documented == set()


def test_the_example_of_move_is_real_output(capsys):
    cluster = [*objects.zonal_nodes(["us-east-1a", "us-east-1b"]), objects.storage_class("fast")]
    [job] = plan_move([*cluster, *database(["us-east-1a"])], "data-db-0", to_zone="us-east-1b")
    print_report(Report(True, False, [job.outcome], []))
    assert capsys.readouterr().out.startswith(example("repair.md", "Move a claim"))
