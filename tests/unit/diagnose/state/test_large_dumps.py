"""What keeps the memory of the read-only commands small, and that it changes no answer."""

import codecs
import gzip
import json
import os
import pty
import subprocess
import tracemalloc

import msgspec
import pytest

from provisioner.devcluster import objects
from provisioner.diagnose.state.cluster_state import ClusterState
from provisioner.diagnose.state.contents import Contents
from provisioner.diagnose.state.documents import objects_in
from provisioner.diagnose.state.files import files_named
from provisioner.diagnose.state.kinds import KINDS
from provisioner.diagnose.state.pages import Buffer
from provisioner.diagnose.state.sharing import SharedParts
from provisioner.diagnose.state.trees import document_of
from tests.harness import COMMAND
from tests.unit.diagnose.running import run, saved
from tests.unit.diagnose.scenes import NOW, RandomCluster, ago, stored, volume


def state_of(path):
    state = ClusterState(NOW)
    Contents([str(path)]).lay_over(state)
    return state


def as_list(items):
    return json.dumps({"apiVersion": "v1", "kind": "List", "items": items}, indent=1, ensure_ascii=False)


def event(name, namespace, age, kind="Normal", reason="Pulled"):
    return stored(objects.named("Event", name, namespace, type=kind, reason=reason, lastTimestamp=ago(age)))


TEXTS = [stored({"kind": "ConfigMap", "metadata": {"name": f"c{n}"}, "data": {"a": "ü🚀" * 9000}}) for n in range(150)]
VOLUME = stored(volume("pv"))
LARGE_DUMPS = {
    "dump.json": lambda: as_list([*TEXTS, VOLUME]).encode(),
    "dump.txt": lambda: as_list([*TEXTS, VOLUME]).encode(),
    "lists.json": lambda: (as_list(TEXTS) + as_list([VOLUME])).encode(),
    "lines.json": lambda: "\n".join(map(json.dumps, [*TEXTS, VOLUME])).encode(),
    "windows.json": lambda: codecs.BOM_UTF8 + as_list([*TEXTS, VOLUME]).replace("\n", "\r\n").encode(),
}


@pytest.mark.parametrize("name", LARGE_DUMPS)
def test_a_large_dump_is_not_copied(tmp_path, name):
    size = (file := tmp_path / name).write_bytes(LARGE_DUMPS[name]())
    tracemalloc.start()
    try:
        state = state_of(file)
        assert tracemalloc.get_traced_memory()[1] < size / 4
    finally:
        tracemalloc.stop()
    assert list(state.volumes) == ["pv"] and state.skipped == {"ConfigMap"}
    assert not isinstance(next(files_named([str(file)])).content, Buffer)  # tracemalloc does not see one.


def packed(folder, content):
    """It is read as a pipe is."""
    (file := folder / "dump.json.gz").write_bytes(gzip.compress(content, compresslevel=1))
    return file


@pytest.mark.parametrize("name", LARGE_DUMPS)
def test_a_stream_is_given_back_as_it_is_decoded(tmp_path, name):
    [file] = files_named([str(packed(tmp_path, LARGE_DUMPS[name]()))])
    found = objects_in(file.content, whole_kinds=())
    assert [one.obj.metadata.name for one in found if one.obj] == ["pv"]
    assert len(file.content[:].lstrip(b"\0")) < len(file.content) / 4


def test_a_stream_is_read_where_a_mapping_cannot_grow(tmp_path, monkeypatch):
    file = packed(tmp_path, as_list([VOLUME, *TEXTS[:60]]).encode())
    monkeypatch.setattr("sys.platform", "darwin")
    monkeypatch.setattr(Buffer, "resize", None)
    assert list(state_of(file).volumes) == ["pv"]


def test_an_object_that_is_compared_outlives_its_part_of_the_stream(tmp_path):
    [file] = files_named([str(packed(tmp_path, as_list([VOLUME, *TEXTS]).encode()))])
    found = objects_in(file.content, whole_kinds={"PersistentVolume"})
    assert file.content[:1] == b"\0" and document_of(found[0].source) == VOLUME


@pytest.mark.parametrize("flaw", [b"\xff", rb"\ud83d", rb"\ude80", codecs.BOM_UTF8])
def test_a_flaw_late_in_a_stream_loses_nothing_before_it(tmp_path, flaw):
    last = stored(volume("last"), annotations={"note": "FLAW"})
    content = as_list([VOLUME, *TEXTS[:60], last]).encode().replace(b"FLAW", flaw)
    assert set(state_of(packed(tmp_path, content)).volumes) == {"pv", "last"}


@pytest.mark.parametrize(("volumes", "words"), [("3", "expected a list"), ("1e999", "a number that is too large")])
def test_a_mistake_late_in_a_stream_is_reported_with_its_line(tmp_path, volumes, words):
    dump = as_list(TEXTS[:60]) + "\n"
    pod = '{"kind": "Pod", "metadata": {"name": "it"}, "spec": {"volumes": VOLUMES}}'.replace("VOLUMES", volumes)
    error = run("explain", "-A", "-f", packed(tmp_path, (dump + pod).encode())).err
    assert f"line {len(dump.splitlines()) + 1}: " in error and words in error.lower()


def test_a_broken_stream_in_a_folder_still_tells_which_kinds_it_held(tmp_path):
    packed(tmp_path, as_list([VOLUME, *TEXTS[:60], {"kind": "Pod", "metadata": {}}]).encode())
    saved(tmp_path, [stored(volume("other"))])
    assert "PersistentVolume" in state_of(tmp_path).unread


def test_only_the_condition_ready_keeps_its_time():
    conditions = [
        {"type": one, "status": "False", "message": "why", "lastTransitionTime": ago(5)} for one in ("Ready", "Other")
    ]
    pod = msgspec.convert({"status": {"conditions": conditions}}, KINDS["Pod"].shape)
    ready, other = pod.status.conditions
    SharedParts().share("Pod", pod)
    assert ready.since and pod.status.conditions == (ready, msgspec.structs.replace(other, last_transition_time=None))


@pytest.mark.parametrize(
    ("encoding", "last_line"), [("utf-16", ""), ("utf-32", ""), ("utf-8", "\nCluster info dumped to standard output\n")]
)
def test_a_large_dump_that_cannot_be_read_in_place_is_read_all_the_same(tmp_path, encoding, last_line):
    (file := tmp_path / "dump.json").write_text(as_list([*TEXTS[:30], VOLUME]) + last_line, encoding)
    assert list(state_of(file).volumes) == ["pv"]


def test_of_the_events_that_nothing_reads_each_namespace_keeps_its_newest(tmp_path):
    unread = [event("old", "a", 50), event("new", "a", 10), event("older", "a", 70), event("only", "b", 90)]
    read = [event("warning", "a", 99, kind="Warning"), event("resize", "a", 99, reason="ExternalExpanding")]
    kept = state_of(saved(tmp_path, unread + read)).events
    assert set(kept) == {("a", "new"), ("b", "only"), ("a", "warning"), ("a", "resize")}


@pytest.mark.parametrize("seed", range(3))
def test_objects_that_share_their_parts_keep_their_values(seed):
    scene, shared = RandomCluster(seed, probes=40), SharedParts()
    pods = []
    for document in scene.objects + scene.probes:
        kind = document["kind"]
        obj, untouched = (msgspec.convert(document, KINDS[kind].shape) for _ in range(2))
        shared.share(kind, obj)
        assert obj == untouched
        pods += [obj] if kind == "Pod" else []
    labels = [pod.metadata.labels for pod in pods]
    assert len(set(map(id, labels))) == len(set(map(json.dumps, labels))) < len(pods)


def test_progress_goes_to_a_terminal_and_never_into_a_pipe(tmp_path):
    command = [*COMMAND, "volumes", "-f", saved(tmp_path, [VOLUME]), "-o", "json"]
    env = os.environ | {"TERM": "xterm"}
    piped = subprocess.run(command, capture_output=True, env=env | {"FORCE_COLOR": "1"}, check=True)
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as shown, open(terminal, "wb") as errors:
        beside_terminal = subprocess.run(command, stdout=subprocess.PIPE, stderr=errors, env=env, check=True)
        errors.write(b"end")
        errors.flush()
        assert b"Reading the files" in shown.read(4096)
    assert piped.stderr == b"" and beside_terminal.stdout == piped.stdout
