import json
import subprocess

import pytest
import yaml

from provisioner.devcluster import objects
from provisioner.diagnose.state import documents, files
from tests.harness import COMMAND, run_cli
from tests.unit.diagnose.running import run

OBJECTS = [
    {"apiVersion": "v1", **objects.node("a-1", {"rack": "01", "worker": ""}, None)[0]},
    {"apiVersion": "v1", **objects.node("b-1", {"rack": "2", "worker": ""}, None)[0]},
    {"apiVersion": "v1", **objects.pod("it", nodeSelector={"rack": "01", "worker": ""})},
]
LIST = {"apiVersion": "v1", "kind": "List", "items": OBJECTS}
YAML, JSON = yaml.safe_dump_all(OBJECTS), json.dumps(LIST, indent=4)
UNUSED = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: x}\ndata: {a: !!binary aGk=}\n---\n"
LONGHORN = "apiVersion: longhorn.io/v1beta2\nkind: Node\nmetadata: {name: x, labels: {rack: '01', worker: ''}}\n---\n"
SERVICE = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "x"}}
OTHERS = [
    *({"kind": kind} for kind in ("PodTemplate", "ReplicaSet", "VolumeSnapshotClass", "ControllerRevision", "Binding")),
    {"apiVersion": "example.com/v1", "kind": "Nodes"},
]
TYPED = {"kind": "NodeList", "apiVersion": "v1", "items": [{"metadata": one["metadata"]} for one in OBJECTS[:2]]}
FORMS = {
    "documents": YAML,
    "YAML List": yaml.safe_dump(LIST),
    "JSON List": JSON,
    "JSON array": json.dumps(OBJECTS),
    "JSON lines": "\n".join(map(json.dumps, OBJECTS)),
    "JSON documents": "\n---\n".join(map(json.dumps, OBJECTS)),
    "JSON with nulls": JSON.replace('"spec": {}', '"spec": {"taints": null}').replace('"labels": {}', '"labels": null'),
    "half an emoji": JSON.replace(
        '"spec": {}', '"spec": {"taints": [{"key": "\\ud83d", "effect": "NoSchedule"}]}'
    ).replace('"NoSchedule"', '"PreferNoSchedule"', 1),
    "the API's own list": json.dumps(TYPED) + json.dumps(OBJECTS[2]),
    "flow style": yaml.safe_dump(LIST, default_flow_style=True),
    "empty documents and comments": f"# top\n---\n---\n# nothing\n---\n{YAML}...\n---\n",
    "helm template": "---\n# Source: a/b.yaml\n" + YAML.replace("labels: {}", "labels:\n  annotations:"),
    "helm install": f"NAME: x\nSTATUS: pending\nHOOKS:\nMANIFEST:\n---\n{YAML}\nNOTES:\n1. Run: this: {{\n",
    "kinds that we do not use": UNUSED + LONGHORN + YAML,
    "kinds that we do not use, in JSON": json.dumps([*OTHERS, *OBJECTS]),
    "kubectl get all": json.dumps(LIST | {"items": [SERVICE, next(yaml.safe_load_all(LONGHORN)), *OBJECTS]}),
    "a List with rare kinds": json.dumps(LIST | {"items": [*OBJECTS, *OTHERS]}),
    "another built-in group": YAML.replace("apiVersion: v1", "apiVersion: apps/v1"),
    "values without quotes": YAML.replace("'01'", "01").replace("''", ""),
    "anchors": YAML + "---\nkind: Node\nx: &m {name: c, labels: {rack: '3'}}\nmetadata: {<<: *m, name: d}\n",
    "an anchor defined twice": YAML + "---\nkind: Node\nx: &n c\ny: &n d\nmetadata: {name: *n}\n",
    "files that were joined": YAML.replace("---\n", "---\n\ufeff") + "\x1a",
    "cordoned with yes": YAML
    + "---\nkind: Node\nmetadata: {name: c, labels: {rack: '01', worker: ''}}\nspec: {unschedulable: yes}\n",
}
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


def feasible(*paths):
    return run("explain", "pod/it", "-o", "json", *(word for path in paths for word in ("-f", path))).json[
        "feasibleNodes"
    ]


@pytest.mark.parametrize("text", FORMS.values(), ids=FORMS)
def test_every_form_gives_the_same_answer(tmp_path, text):
    (file := tmp_path / "f").write_text(text)
    assert feasible(file) == ["a-1"]


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("text", [f"# café\n{YAML}", JSON.replace("busybox", "café")], ids=["yaml", "json"])
def test_every_encoding_gives_the_same_answer_with_crlf(tmp_path, text, encoding):
    (file := tmp_path / "f").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert feasible(file) == ["a-1"]


def test_files_folders_and_standard_input_add_up(tmp_path):
    (tmp_path / "in/deep").mkdir(parents=True)
    (tmp_path / "in/deep/b.YML").write_text(yaml.safe_dump(OBJECTS[1]))
    (tmp_path / "in/values.yaml").write_text("replicas: 3\n")
    (tmp_path / "in/empty.yaml").write_text("")
    (tmp_path / "in/README.md").write_text("a: b: c")
    (tmp_path / "a.json").write_text(json.dumps(OBJECTS[0]))
    args = ["-f", tmp_path / "in", "-f", "-", "--filename", tmp_path / "a.json"]
    ran = run_cli("explain", "pod/it", *args, stdin=json.dumps(OBJECTS[2]), env={"PYTHONIOENCODING": "ascii"})
    assert ran.returncode == 0 and "+ 1 of 2 nodes can take it" in ran.stdout


POD = "kind: Pod\nmetadata:\n  name: it\n"
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}x]\n" for n in range(1, 30))
WRONG = json.dumps(
    {"kind": "List", "items": [OBJECTS[0], {"kind": "Pod", "metadata": {"name": "it"}, "spec": {"volumes": 3}}]},
    indent=1,
)
BROKEN = {
    "indentation": (POD + " spec: {}\n", 4, "expected key"),
    "tab": (POD + "spec:\n\tnodeName: a\n", 5, "a tab is used"),
    "open quote": (POD + 'spec: "a\n', 4, "end of stream"),
    "wrong type": (
        f"{UNUSED}{POD}spec:\n  tolerations:\n  - key: a\n  - key: [b]\n",
        12,
        "Pod it: spec.tolerations[1].key: expected text, got a list",
    ),
    "wrong type in JSON": (WRONG, WRONG[: WRONG.index('"volumes"')].count("\n") + 1, "spec.volumes: expected a list"),
    "replicas": ("kind: Deployment\nmetadata: {name: d}\nspec:\n  replicas: many\n", 4, "a whole number"),
    "size": (
        "kind: PersistentVolume\nmetadata: {name: v}\nspec: {capacity: {storage: 1GB}}\n",
        3,
        "spec.capacity.storage: '1GB' is not a quantity",
    ),
    "operator": (
        POD
        + "spec:\n  topologySpreadConstraints:\n  - topologyKey: a\n"
        + "    labelSelector: {matchExpressions: [{key: a, operator: in}]}\n",
        7,
        "'in' is none of",
    ),
    "size in a template": (
        "kind: StatefulSet\nmetadata: {name: s}\nspec:\n  volumeClaimTemplates:\n  - spec:\n"
        "      resources:\n        requests:\n          storage: 1 Gi\n",
        8,
        "spec.volumeClaimTemplates[0].spec.resources.requests.storage: '1 Gi' is not",
    ),
    "kind in another case": ("apiVersion: apps/v1\nkind: Statefulset\n", 2, "Write StatefulSet"),
    "misspelled kind": ("kind: Deploymnet\n", 1, "Write Deployment"),
    "field in another case": (POD + "spec:\n  affinity:\n    podAntiaffinity: {}\n", 6, "Write podAntiAffinity"),
    "misspelled field in JSON": (
        '{"kind": "Pod", "metadata": {"name": "it"},\n"spec": {"affinity": {"podAntiaffinity": {}}}}',
        2,
        "Write podAntiAffinity",
    ),
    "field in the singular": ("kind: StorageClass\nmetadata: {name: c}\nallowedTopology: []\n", 3, "allowedTopologies"),
    "misspelled field": (
        "kind: PersistentVolumeClaim\nmetadata: {name: c}\nspec:\n  storageClass: fast\n",
        4,
        "no field 'storageClass'. Write storageClassName",
    ),
    "field at the wrong depth": (
        POD + "spec:\n  topologySpreadConstraints:\n  - topologyKey: a\n    labelSelector:\n      maxSkew: 2\n",
        8,
        "the fields here are matchLabels, matchExpressions",
    ),
    "misspelled List": ("kind: list\nitems: []\n", 1, "Write List"),
    "plural in JSON": (
        '{"kind": "List", "items": [\n{"apiVersion": "v1", "kind": "nodes"}]}',
        2,
        "Write Node",
    ),
    "pasted from Markdown": (f"```yaml\n{POD}```\n", 1, "allows no '`' here"),
    "no name": ("\nkind: Pod\nmetadata: {}\n", 3, "no metadata.name"),
    "no kind": ("metadata: {name: a}\n", 1, "no kind"),
    "no separator": (POD + POD, 4, "Put a line of ---"),
    "Helm template": ("kind: Pod\nmetadata:\n  name: {{ .Release.Name }}\n", 3, "helm template"),
    "prose": ("error: the server could not\n---\nbe reached\n", 3, "expected a Kubernetes object"),
    "cut JSON": ('{\n "kind": "List",\n "items": [\n  {"kind": "Po', 4, "not valid JSON"),
    "binary": (b"\x7fELF\x02\x01", 1, "not a text file"),
    "control character": (POD + "# \x07\n", 4, "control characters"),
    "aliases": (BOMB, 7, "limit of 1,000,000"),
    "alias of itself": ("a: &a [*a]\n", 1, "no complete anchor"),
    "deep YAML": ("a: " + "[" * 100_000, 1, "limit of 100 levels"),
    "deep JSON": ('{"a":' * 100_000, 1, "limit of 100 levels"),
}


@pytest.mark.parametrize(("content", "line", "cause"), BROKEN.values(), ids=BROKEN)
def test_a_broken_file_gives_its_name_line_and_cause(tmp_path, content, line, cause):
    (file := tmp_path / "bad.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    ran = run("plan", "-f", file)
    assert (ran.status, ran.out) == (2, "")
    assert f"{file}, line {line}: " in ran.err and cause in ran.err


def test_a_missing_empty_or_oversized_file_is_refused(tmp_path, monkeypatch):
    file = tmp_path / "f.yaml"
    assert "No such file" in run("doctor", "-f", file).err
    file.write_text("# nothing\n")
    assert "no Kubernetes object" in run("doctor", "-f", file).err
    monkeypatch.setattr(documents, "MAX_YAML_BYTES", 5)
    assert "Save it with -o json" in run("doctor", "-f", file).err
    with file.open("wb") as sparse:
        sparse.truncate(files.MAX_BYTES + 1)
    assert "limit of 1 GiB" in run("doctor", "-f", file).err


def test_a_stored_object_may_have_fields_that_are_newer_than_we_are(tmp_path):
    stored = "kind: Pod\nmetadata: {name: it, uid: u}\nspec: {affinity: {gangAffinity: {}}}\n"
    (file := tmp_path / "dump.yaml").write_text(f"{stored}---\nkind: Node\nmetadata: {{name: a}}\n")
    assert run("explain", "pod/it", "-f", file, "-o", "json").json["feasibleNodes"] == ["a"]


def test_a_pipe_that_brings_nothing_does_not_pass_as_an_empty_plan(tmp_path, monkeypatch):
    (file := tmp_path / "nodes.yaml").write_text("kind: Node\nmetadata: {name: a}\n")
    (tmp_path / "nothing").touch()
    with open(tmp_path / "nothing") as nothing:
        monkeypatch.setattr("sys.stdin", nothing)
        ran = run("plan", "-f", file, "-f", "-")
    assert ran.status == 2 and "no Kubernetes object in standard input" in ran.err


def test_standard_input_reserves_only_the_memory_that_it_needs():
    limited = ["sh", "-c", 'ulimit -v 819200 && exec "$@"', "sh", *COMMAND]
    ran = subprocess.run([*limited, "explain", "pod/it", "-f", "-"], input=YAML, capture_output=True, text=True)
    assert (ran.returncode, ran.stderr) == (0, "")
