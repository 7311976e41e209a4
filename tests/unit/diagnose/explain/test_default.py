"""A tick is a positive finding. One field of a sound cluster is spoiled at a time, mostly in ways with no rule."""

from pathlib import Path

import pytest

from provisioner.devcluster.objects import ZONE, zonal_nodes
from tests.unit.diagnose.explain.healthy import CLAIM, POD, SET, VOLUME, Dump, condition, warned
from tests.unit.diagnose.scenes import ago, in_place

OF_SET = ["-A", f"sts/{SET}"]
OF_POD = [*OF_SET, f"pod/{POD}"]
OF_ALL = [*OF_POD, f"pvc/{CLAIM}", f"pv/{VOLUME}"]
HELD = {"deletionTimestamp": ago(5), "finalizers": ["example.com/moon"]}

# The field, its value, words of the answer, and the questions whose answer must have them.
SPOILED = [
    ("claim.status.conditions", condition("Haunted", message="by the moon"), "by the moon", OF_ALL),
    ("claim.status.conditions", condition("Healthy", "False"), "Healthy=False", OF_ALL),
    ("claim.status.conditions", condition("Resizing", "Unknown"), "Resizing=Unknown", OF_ALL),
    ("claim.status.phase", "Frozen", "Frozen", OF_ALL),
    ("claim.status.phase", "Lost", "", OF_ALL),
    ("claim.status.capacity.storage", "512Mi", "512Mi", OF_ALL),
    ("claim.status.accessModes", ["ReadOnlyMany"], "ReadOnlyMany", OF_ALL),
    ("claim.status.allocatedResourceStatuses.storage", "Pondering", "Pondering", OF_ALL),
    ("claim.status.modifyVolumeStatus.status", "Pondering", "Pondering", OF_ALL),
    ("claim.status.currentVolumeAttributesClassName", "gold", "gold", OF_ALL),
    ("claim.spec.volumeAttributesClassName", "gold", "gold", OF_ALL),
    ("claim.spec.resources.requests.storage", "7Gi", "7Gi", OF_ALL),
    ("claim.spec.volumeMode", "Block", "Block", OF_ALL),
    ("volume.status.phase", "Frozen", "Frozen", OF_ALL),
    ("volume.status.phase", "Available", "not bound to it", OF_ALL),
    ("volume.status.message", "the moon is full", "the moon is full", OF_ALL),
    ("volume.spec.capacity.storage", "512Mi", "512Mi", OF_ALL),
    ("volume.spec.claimRef", None, "claimRef", OF_ALL),
    ("volume.spec.nodeAffinity.required", in_place(ZONE, "b"), "does not admit", OF_ALL),
    ("attachment.status.attached", False, "VolumeAttachment", OF_ALL),
    ("attachment.spec.nodeName", "b-1", "b-1", OF_ALL),
    ("attachment.metadata.deletionTimestamp", ago(5), "VolumeAttachment", OF_ALL),
    ("csi_node.spec.drivers", [], "not registered", OF_ALL),
    ("node.status.conditions", [condition("Ready", "False")], "not ready", OF_ALL),
    ("node.status.conditions", [condition("Ready", "Unknown")], "unreachable", OF_ALL),
    ("node.metadata.deletionTimestamp", ago(5), "being deleted", OF_ALL),
    ("pod.status.conditions", condition("Haunted", message="by the moon"), "by the moon", OF_POD),
    ("pod.status.conditions", condition("PodResizePending", reason="Infeasible"), "Infeasible", OF_POD),
    ("pod.status.phase", "Failed", "Failed", OF_POD),
    ("pod.status.phase", "Frozen", "Frozen", OF_POD),
    ("pod.metadata.generation", 2, "not taken up", OF_POD),
    ("stateful_set.metadata.generation", 3, "not taken up", OF_SET),
    ("stateful_set.status.readyReplicas", 0, "0 ready", OF_SET),
    ("stateful_set.status.updatedReplicas", 0, "newest template", OF_SET),
    ("stateful_set.status.conditions", [condition("Haunted")], "Haunted", OF_SET),
]
OBJECTS = [("claim", OF_ALL), ("volume", OF_ALL), ("pod", OF_POD), ("stateful_set", OF_SET)]


def assert_no_tick(ask, dump, questions, words):
    for question in questions:
        ran = ask(dump.objects, "explain", question)
        assert not ran.json["confirmed"] and words in ran.out, f"{question}: {ran.out}"


@pytest.mark.parametrize("question", OF_ALL)
def test_a_sound_cluster_gets_a_tick_and_no_warning(ask, question):
    ran = ask(Dump().objects, "explain", question, output="text")
    assert ran.status == 0 and ran.out.splitlines()[1].startswith("✓ ")
    assert "\n!" not in ran.out and "Not judged" not in ran.out


@pytest.mark.parametrize("name", ["local", "regional", "zonal", "zone-and-rack"])
def test_a_shipped_example_raises_no_alarm(ask, name):
    example = Path(__file__).parents[4] / "deploy" / "examples" / f"{name}.yaml"
    said = ask(zonal_nodes("abc"), "plan", "-f", example).json
    assert said["ok"] and said["warnings"] == []


@pytest.mark.parametrize(("path", "value", "words", "questions"), SPOILED, ids=[one[0] for one in SPOILED])
def test_a_spoiled_field_is_quoted_and_gets_no_tick(ask, path, value, words, questions):
    dump = Dump()
    dump.set(path, value)
    assert_no_tick(ask, dump, questions, words)


@pytest.mark.parametrize(("name", "questions"), OBJECTS)
def test_a_recent_warning_that_we_do_not_know_is_quoted(ask, name, questions):
    dump = Dump()
    dump.add(warned(getattr(dump, name), "Eclipse", "the moon is gone"))
    assert_no_tick(ask, dump, questions, "the moon is gone")


def test_a_warning_is_recent_in_files_that_do_not_tell_their_age(ask):
    dump = Dump()
    dump.drop("Lease", "Event")
    dump.add(warned(dump.claim, "Eclipse", "the moon is gone", age=999_999))
    assert_no_tick(ask, dump, OF_ALL, "the moon is gone")


@pytest.mark.parametrize(("name", "questions"), OBJECTS)
def test_an_object_that_was_just_deleted_gets_no_tick(ask, name, questions):
    dump = Dump()
    getattr(dump, name)["metadata"] |= HELD
    assert_no_tick(ask, dump, questions, "being deleted")


KINDS = {"Node": "", "CSINode": "", "VolumeAttachment": "", "PersistentVolume": "pv/", "PersistentVolumeClaim": "pvc/"}


@pytest.mark.parametrize(("kind", "own"), KINDS.items())
def test_a_kind_that_the_files_lack_is_named_and_is_no_fault(ask, kind, own):
    dump = Dump()
    dump.drop(kind)
    questions = [question for question in OF_ALL if not (own and question.startswith(own))]
    assert_no_tick(ask, dump, questions, kind)
    assert [ask(dump.objects, "explain", question).status for question in questions] == [0] * len(questions)


def test_an_attached_volume_gets_no_tick_from_files_without_pods(ask):
    dump = Dump()
    dump.drop("Pod")
    assert_no_tick(ask, dump, ["-A", f"pvc/{CLAIM}", f"pv/{VOLUME}"], "no pod is seen")


def test_a_pending_pod_in_files_without_claims_gets_the_schedulers_words_and_no_advice_to_create_one(ask):
    dump = Dump()
    dump.replace_pod()
    dump.set("pod.status.conditions", [condition("PodScheduled", "False", message="volume node affinity conflict")])
    dump.drop("PersistentVolumeClaim", "PersistentVolume")
    ran = ask(dump.objects, "explain", f"pod/{POD}", output="text")
    assert ran.status == 1 and "affinity conflict" in ran.out and "hold no PersistentVolumeClaim" in ran.out
    assert "Create the claim" not in ran.out
