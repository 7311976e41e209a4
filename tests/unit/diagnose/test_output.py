"""What people see: the manual's examples, and long keys on a narrow terminal."""

import pytest

from provisioner.devcluster import objects
from provisioner.devcluster.objects import ZONE, apart, node, stateful_set, storage_class
from tests.unit.diagnose.running import run, saved
from tests.unit.diagnose.scenes import EBS, EBS_ZONE, REQUIRED, bound, controller, in_place, stored, term, volume
from tests.unit.manual import example

WEB = {"app": "web"}
GP3 = storage_class("gp3", EBS)


def nodes(*names, keys=(EBS_ZONE,)):
    def labels(zone):
        return {ZONE: zone, EBS_ZONE: zone, "kubernetes.io/os": "linux"}

    return [obj for name in names for obj in node(name, labels(name.rpartition("-")[0]), keys, driver=EBS)]


def test_the_example_of_explain_is_real_output(ask):
    scene = [
        *nodes("a-1", "a-2", "b-1"),
        *bound("data", in_place(ZONE, "a"), driver=EBS),
        objects.pod("web-1", labels=WEB, nodeName="a-1"),
        objects.pod("backup", ["data"], affinity=apart(WEB)),
    ]
    shown = example("diagnose.md", "Why something is stuck")
    assert ask(scene, "explain", "pod/backup", output="text").out.startswith(shown)


def test_the_example_of_plan_is_real_output(ask):
    web = stateful_set("web", "gp3", 3, affinity=apart(WEB))
    web["spec"]["volumeClaimTemplates"][0]["spec"]["resources"]["requests"]["storage"] = "10Gi"
    shown = example("diagnose.md", "Check manifests")
    assert ask([*nodes("a-1", "a-2", "b-1"), GP3, web], "plan", output="text").out.startswith(shown)


def test_the_example_of_volumes_is_real_output(ask):
    owner = {"namespace": objects.APPS, "name": "data-db-0"}
    spec = {"claimRef": owner, "storageClassName": "kept", "persistentVolumeReclaimPolicy": "Retain"}
    scene = [
        stored(volume("pvc-0b1c", in_place(ZONE, "a"), phase="Released", **spec), age=90 * 86400),
        stored(volume("pvc-77e0", in_place(ZONE, "a"), phase="Bound", **spec), age=2 * 3600),
        stored(objects.pod("db-0", ["data-db-0"])),
    ]
    shown = example("recipes.md", "An application has come back empty")
    assert ask(scene, "volumes", output="text").out.startswith(shown)


@pytest.mark.parametrize("words", [["plan"], ["explain", "pod/it"], ["explain", "pvc/data"]])
def test_no_label_is_cut_in_two_at_80_columns(ask, monkeypatch, words):
    monkeypatch.setenv("COLUMNS", "80")
    scene = nodes("us-east-1a-1", "us-east-1b-1", keys=("kubernetes.io/os", EBS_ZONE, ZONE))
    out = ask([*scene, GP3, objects.claim("data", "gp3"), objects.pod("it", ["data"])], *words, output="text").out
    assert max(map(len, out.splitlines())) <= 80
    assert out.count("topolo") == out.count(f"{ZONE}=us-east-1") + out.count(f"{EBS_ZONE}=us-east-1") > 2
    assert "linux/" not in out


def test_a_driver_whose_nodes_are_not_in_the_files_is_not_said_to_have_none(ask):
    out = ask([GP3, controller()], "doctor", output="text").out
    assert "Nodes  not known" in out and "0 nodes" not in out


def test_the_sidecars_refusal_is_part_of_the_reason(ask):
    scene = [*nodes("a-1"), GP3, objects.claim("data", "gp3", accessModes=["RWO"]), objects.pod("it", ["data"])]
    assert "RWO" in ask(scene, "explain", "pod/it").json["summary"]


def shy(**fields):
    return objects.pod("it", affinity={"podAntiAffinity": {REQUIRED: [term(WEB, **fields)]}})


@pytest.mark.parametrize(
    ("more", "command", "words"),
    [
        (shy(key="zone"), "plan", "No node has the label 'zone'"),
        (shy(namespaceSelector={"matchLabels": {"team": "x"}}), "plan", "The files hold no Namespace"),
        (
            {"apiVersion": "example.com/v1", "kind": "Job", "metadata": {"name": "it"}},
            "plan",
            "kind Job are not placed",
        ),
        (shy(), "doctor", "no swap is checked"),
    ],
)
def test_an_answer_that_passes_says_what_it_could_not_see(ask, more, command, words):
    ran = ask([*nodes("a-1"), GP3, more], command, output="text")
    assert ran.status == 0 and words in ran.out


def test_a_replica_that_does_not_exist_yet_is_left_to_plan(ask):
    ran = ask([stateful_set("web", "gp3", 1)], "explain", "pod/web-0")
    assert ran.status == 2 and "csi-provisioner plan" in ran.err


@pytest.mark.parametrize("words", [["explain", "pod/it"], ["doctor"], ["doctor", "deploy/controller"]])
def test_one_f_takes_all_the_files_of_a_shell_pattern_beside_an_operand(tmp_path, words):
    files = saved(tmp_path, [shy(), controller()], "apps.json"), saved(tmp_path, nodes("a-1"), "nodes.json")
    ran = run(*words, "-f", *files, "-o", "json")
    assert ran.status == 0 and (ran.json.get("feasibleNodes") == ["a-1"] or ran.json["drivers"][0]["nodes"] == 1)


@pytest.mark.parametrize(
    ("fields", "way", "useless"),
    [({"key": "rack"}, "label the nodes with rack", "maxSkew"), ({"minDomains": 3}, "lower minDomains", "emptier")],
)
def test_the_remedy_of_a_spread_fits_its_cause(ask, fields, way, useless):
    pod = objects.pod("it", labels=WEB, topologySpreadConstraints=[term(WEB, **fields)])
    scene = [*nodes("a-1"), objects.pod("other", labels=WEB, nodeName="a-1"), pod]
    [cause] = ask(scene, "explain", "pod/it").json["conflict"]
    assert way in cause["wayOut"] and useless not in cause["wayOut"]
