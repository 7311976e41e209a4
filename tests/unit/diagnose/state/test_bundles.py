"""What people's tools write: cluster-info dumps, support bundles, must-gather and Insights archives."""

import bz2
import gzip
import io
import json
import lzma
import random
import tarfile
import tracemalloc
import zipfile

import pytest
import yaml

from provisioner.devcluster import objects
from provisioner.devcluster.objects import APPS, ZONE
from provisioner.diagnose.state import files
from provisioner.diagnose.state.bundles import without_logs
from provisioner.diagnose.state.cluster_state import ClusterState
from provisioner.diagnose.state.contents import Contents
from tests.harness import run_cli
from tests.unit.diagnose.running import run
from tests.unit.diagnose.scenes import bound, in_place, stored

NODE = stored(objects.node("a-1", {ZONE: "a"}, None)[0])
POD = stored(objects.pod("web", ["data"]))
CLAIM, VOLUME = map(stored, bound("data", in_place(ZONE, "b")))
CLAIMS = "PersistentVolumeClaim"


def without_kind(obj):
    return {name: value for name, value in obj.items() if name != "kind"}


def typed(kind, *items):
    return {"apiVersion": "v1", "kind": f"{kind}List", "items": [without_kind(item) for item in items] or None}


def as_json(value):
    return json.dumps(value, indent=4) + "\n"


def as_yaml(value):
    return "---\n" + yaml.safe_dump({"apiVersion": "v1"} | value)


def log(text):
    mark = "logs for container main of pod apps/web ===="
    return f"==== START {mark}\n{text}==== END {mark}\n"


NOISE = {
    "web/logs.txt": log("kind: Pod\n{"),
    "audit.json": '{"kind": "Pod", "msg": "ready"}\n{ unbalanced',
    "errors.json": '["the server could not find the requested resource"]',
    "version.json": '{"metadata": {"name": "version", "uid": "7b9e-21"}, "spec": {}}',
    "values.yaml": "password: ***HIDDEN***\n",
    "._nodes.json": "\0\5\26\7kind:",
    "binary.json": "\0\1\2",
}
BUNDLES = {
    "support bundle": {
        "cluster-resources/nodes.json": as_json(typed("Node", NODE)),
        "cluster-resources/pods/apps.json": as_json(typed("Pod", POD)),
        "cluster-resources/pvcs/apps.json": as_json(typed(CLAIMS, CLAIM)),
        "cluster-resources/pvs.json": as_json(typed("PersistentVolume", VOLUME)),
        "cluster-resources/resources.json": '[{"kind": "APIResourceList", "resources": [{"kind": "Pod"}]}]',
        "kots/config.yaml": "apiVersion: v1\nkind: Config\nmetadata: {name: ***HIDDEN***}\n",
    },
    "support bundle without kinds": {
        "cluster-resources/nodes.json": as_json([without_kind(NODE)]),
        "cluster-resources/pods/apps.json": as_json({"items": [without_kind(POD)]}),
        "cluster-resources/pvcs/apps.json": as_json([without_kind(CLAIM)]),
        "cluster-resources/pvs.json": as_json([without_kind(VOLUME)]),
    },
    "must-gather": {
        "image/cluster-scoped-resources/core/nodes/a-1.yaml": as_yaml(NODE),
        "image/cluster-scoped-resources/core/persistentvolumes/pv-data.yaml": as_yaml(VOLUME),
        "image/namespaces/apps/core/pods.yaml": as_yaml({"kind": "PodList", "items": [POD]}),
        "image/namespaces/apps/core/events.yaml": as_yaml(typed("Event")),
        "image/namespaces/apps/core/persistentvolumeclaims.yaml": as_yaml(typed(CLAIMS, CLAIM)),
        "image/namespaces/apps/core/secrets.yaml": as_yaml(stored(objects.named("Secret", "s"))) + "data: [\n",
        "image/namespaces/apps/pods/web/web.yaml": as_yaml(POD),
    },
    "Insights": {
        "config/node/a-1.json": as_json(without_kind(NODE)),
        "config/pod/apps/web.json": as_json(without_kind(POD)),
        "config/persistentvolumeclaims/apps/data.json": as_json(without_kind(CLAIM)),
        "config/persistentvolumes/pv-data.json": as_json(without_kind(VOLUME)),
        "events/apps.json": '{"items": [{"namespace": "apps", "reason": "FailedScheduling"}]}',
    },
}


def folder_of(top, texts):
    for name, text in texts.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text(text)
    return top


def tar_of(texts):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for name, text in texts.items():
            entry = tarfile.TarInfo(f"./bundle/{name}")
            entry.size = len(text.encode())
            archive.addfile(entry, io.BytesIO(text.encode()))
    return packed.getvalue()


def state_of(*paths):
    state = ClusterState(0)
    Contents(list(map(str, paths))).lay_over(state)
    return state


@pytest.mark.parametrize("form", ["folder", "tar", "tar.gz"])
@pytest.mark.parametrize("texts", BUNDLES.values(), ids=BUNDLES)
def test_each_bundle_gives_its_objects_and_nothing_else(tmp_path, texts, form):
    path = tmp_path / f"bundle.{form}"
    if form == "folder":
        folder_of(path, texts | NOISE)
    else:
        path.write_bytes((gzip.compress if form == "tar.gz" else bytes)(tar_of(texts | NOISE)))
    state = state_of(path)
    assert {kind: list(table) for kind, table in state.tables.items() if table} == {
        "Node": ["a-1"],
        "Pod": [(APPS, "web")],
        CLAIMS: [(APPS, "data")],
        "PersistentVolume": ["pv-data"],
    }
    assert state.notes == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("printed", [as_json, as_yaml])
def test_a_cluster_info_dump_is_read_around_its_logs(tmp_path, printed, encoding):
    logs = log("") + log(as_json(stored(objects.pod("logged"))) + "no end of line")
    text = printed(typed("Node", NODE)) + logs + printed(typed("Pod", POD)) + logs
    text += "Cluster info dumped to standard output\n"
    (file := tmp_path / "dump.txt").write_text(text, encoding, newline="\r\n")
    state = state_of(file)
    assert (list(state.nodes), list(state.pods)) == (["a-1"], [(APPS, "web")])


@pytest.mark.parametrize("seed", range(20))
def test_logs_are_dropped_wherever_the_pieces_end(seed):
    chance = random.Random(seed)
    kept = ["x" * chance.randrange(3000) + "\n" for _ in range(5)]
    text = "".join(log("y" * chance.randrange(3000)) + part for part in kept).encode()
    size = chance.choice([1, 7, 100, 1500, 50_000])
    pieces = (text[start : start + size] for start in range(0, len(text), size))
    assert b"".join(without_logs(pieces)).split() == "".join(kept).encode().split()


def test_a_state_knows_only_the_kinds_and_namespaces_that_were_looked_at(tmp_path):
    texts = {"pods.json": as_json(typed("Pod", POD)), "pvs.json": as_json(typed("PersistentVolume"))}
    state = state_of(folder_of(tmp_path, texts))
    assert state.knows("PersistentVolume") and state.knows("Pod", APPS)
    assert not state.knows(CLAIMS) and not state.knows("Pod", "other")


def test_a_sample_a_failed_listing_and_a_broken_part_are_not_taken_for_the_whole(tmp_path):
    insights = state_of(folder_of(tmp_path / "insights", BUNDLES["Insights"]))
    assert insights.knows("Node") and not insights.knows("Pod") and not insights.knows("PersistentVolume")

    texts = BUNDLES["support bundle"] | {
        "cluster-resources/pvcs-errors.json": '{"other": "forbidden"}',
        "cluster-resources/pods/other.json": as_json(typed("Pod", POD))[:-50],
    }
    state = state_of(folder_of(tmp_path / "support", texts))
    assert state.pods and state.has_gaps and "pods/other.json is left out" in state.notes[0]
    assert state.knows("PersistentVolume") and not state.knows("Pod") and not state.knows(CLAIMS)


@pytest.mark.parametrize("fault", [{"spec": []}, {"metadata": {"uid": "nameless"}}])
def test_one_stored_object_that_cannot_be_read_does_not_stop_the_others(tmp_path, fault):
    odd = stored(objects.pod("odd")) | fault
    state = state_of(folder_of(tmp_path, {"pods.json": as_json(typed("Pod", odd, POD))}) / "pods.json")
    assert list(state.pods) == [(APPS, "web")] and not state.knows("Pod") and "is left out" in state.notes[0]


def test_a_broken_manifest_beside_a_dump_is_still_an_error(tmp_path):
    folder_of(tmp_path, {"dump.json": as_json(NODE), "web.yaml": "kind: Pod\nmetadata:\n  name: a\n uid: 1000\n"})
    ran = run("plan", "-f", tmp_path)
    assert ran.status == 2 and "web.yaml, line 4" in ran.err


def zip_of(texts):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in texts.items():
            archive.writestr(name, text)
    return packed.getvalue()


TAR = tar_of(BUNDLES["support bundle"])
PACKED = gzip.compress(TAR)
SECOND_HEADER = TAR.index(b"./bundle/cluster-resources/pods")
DAMAGED = {
    "cut short": PACKED[: len(PACKED) // 2],
    "zip cut short": zip_of(BUNDLES["support bundle"])[:200],
    "xz cut short": lzma.compress(TAR)[:200],
    "wrong checksum": PACKED[:-8] + bytes(4) + PACKED[-4:],
    "garbage": PACKED[:30] + bytes(50) + PACKED[80:],
    "tar cut between two files": TAR[:SECOND_HEADER],
    "tar with a damaged header": TAR[:SECOND_HEADER] + b"x" + TAR[SECOND_HEADER + 1 :],
}


@pytest.mark.parametrize("content", DAMAGED.values(), ids=DAMAGED)
def test_a_damaged_archive_is_refused(tmp_path, content):
    (file := tmp_path / "bundle.tgz").write_bytes(content)
    ran = run("explain", "-A", "-f", file)
    assert (ran.status, ran.out) == (2, "") and "damaged or cut short" in ran.err


@pytest.mark.parametrize(
    ("name", "size", "words"),
    [("pod.log", files.MAX_UNPACKED_BYTES + 1, "limit of 4 GiB"), ("pods.json", files.MAX_BYTES + 1, "limit of 1 GiB")],
)
def test_an_entry_past_a_limit_is_refused_by_its_header(tmp_path, name, size, words):
    entry = tarfile.TarInfo(name)
    entry.size = size
    (file := tmp_path / "bundle.tgz").write_bytes(gzip.compress(entry.tobuf() + b'{"kind": "List"' + b" " * (3 << 20)))
    ran = run("explain", "-A", "-f", file)
    assert ran.status == 2 and words in ran.err


def test_too_many_files_and_other_packers_are_refused(tmp_path, monkeypatch):
    (file := tmp_path / "bundle").write_bytes(PACKED)
    monkeypatch.setattr(files, "MAX_ARCHIVED_FILES", 2)
    assert "limit of 2 files" in run("explain", "-A", "-f", file).err
    file.write_bytes(zip_of(BUNDLES["support bundle"]))
    assert "limit of 2 files" in run("explain", "-A", "-f", file).err
    file.write_bytes(b"\x28\xb5\x2f\xfd")
    assert "packed with zstd" in run("explain", "-A", "-f", file).err


@pytest.mark.parametrize("form", ["archive", "dump"])
def test_logs_take_no_memory(tmp_path, form):
    lines = '{"level": "info"}\n' * 2_000_000
    archive = tar_of({"a.log": lines, "b.json": lines, "node.json": as_json(NODE)})
    (file := tmp_path / "input").write_bytes(archive if form == "archive" else (log(lines) + as_json(NODE)).encode())
    tracemalloc.start()
    try:
        assert state_of(file).nodes
        assert tracemalloc.get_traced_memory()[1] < len(lines) / 4
    finally:
        tracemalloc.stop()
    # tracemalloc does not see a mapping.
    assert sum(len(one.content) for one in files.files_named([str(file)])) < len(lines) / 4


def test_standard_input_may_be_an_archive():
    ran = run_cli("volumes", "-f", "-", stdin=TAR.decode())
    assert ran.returncode == 0 and "pv-data" in ran.stdout


@pytest.mark.parametrize("form", ["clean", "BOM", "logs"])
def test_a_json_file_that_is_large_enough_to_be_mapped_reads_like_a_small_one(tmp_path, form):
    pods = [stored(objects.pod(f"web-{number}"), annotations={"a": "x" * 1000}) for number in range(1500)]
    text = as_json(typed("Pod", *pods)) + (log("{") if form == "logs" else "")
    (tmp_path / "pods.json").write_text(text, "utf-8-sig" if form == "BOM" else "utf-8")
    assert len(state_of(tmp_path).pods) == len(state_of(tmp_path / "pods.json").pods) == 1500


SAVED = as_json({"apiVersion": "v1", "kind": "List", "items": [CLAIM]})
PACKINGS = {
    "bundle.zip": zip_of({"claims.json": SAVED}),
    "bundle.tar.xz": lzma.compress(tar_of({"claims.json": SAVED})),
    "bundle.tar.bz2": bz2.compress(tar_of({"claims.json": SAVED})),
    "hidden.tar": tar_of({"home/.cache/claims.json": SAVED}),
    "claims.json.gz": gzip.compress(SAVED.encode()),
    "claims.txt": SAVED.encode(),
    "kubectl_get_-o_json_pvc": SAVED.encode(),
}


@pytest.mark.parametrize("name", PACKINGS)
def test_a_dump_is_read_however_it_is_packed_and_also_inside_a_folder(tmp_path, name):
    (tmp_path / name).write_bytes(PACKINGS[name])
    assert state_of(tmp_path / name).claims and state_of(tmp_path).claims


def test_a_chart_and_notes_beside_a_dump_are_not_manifests(tmp_path):
    manifest = "apiVersion: v1\nkind: Pod\nmetadata: {name: {{ .Values.name }}}\n"
    (tmp_path / "chart.tgz").write_bytes(gzip.compress(tar_of({"chart/templates/pod.yaml": manifest})))
    folder_of(tmp_path, {"notes.txt": manifest, "claims.json": SAVED})
    state = state_of(tmp_path)
    assert state.claims and not state.pods and not state.notes


def test_an_error_in_place_of_a_list_is_a_gap(tmp_path):
    folder_of(tmp_path, {"claims.json": SAVED, "events.json": "Error from server (Forbidden): events is forbidden"})
    assert state_of(tmp_path).unread == {"Event"}
