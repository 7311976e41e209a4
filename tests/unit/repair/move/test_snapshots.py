"""An undone move leaves no snapshot under a class that retains, whenever the snapshot controller makes the content."""

import asyncio

import pytest

from provisioner.devcluster.objects import APPS
from provisioner.repair.move.snapshots import BEING_DELETED
from provisioner.repair.swap.outcomes import Status
from provisioner.volumes.repairs import Operation
from tests.unit.repair.swap.test_setbacks import FewLooks, refusal
from tests.unit.repair.swap.world import NAMES, World

SNAPSHOTS, CONTENTS = "volumesnapshots", "volumesnapshotcontents"
HELD_BY_CONTROLLER = {"metadata": {"finalizers": ["snapshot.storage.kubernetes.io/protection"]}}
LET_GO = {"metadata": {"finalizers": None}}


class SlowSnapshots(World):
    """No snapshot becomes ready. Each gets its content at the given moment, or else never."""

    patience = FewLooks(api_server=1)

    def __init__(self, moment, sees_policy=True, lets_go=True, owner=None, loses_answer=False):
        super().__init__()
        self.moment, self.sees_policy, self.lets_go, self.owner = moment, sees_policy, lets_go, owner
        self.loses_answer = loses_answer
        self.made, self.in_back_end = 0, set()

    def _snapshot_and_restore(self):
        pass

    async def exchange(self, request, authorization):
        deleted = request.method == "DELETE" and f"/{SNAPSHOTS}/" in request.target
        reply = await super().exchange(request, authorization)
        for snapshot in self.store.all(SNAPSHOTS):
            meta = snapshot["metadata"]
            if "finalizers" not in meta:
                self.store.patch(SNAPSHOTS, meta["name"], HELD_BY_CONTROLLER, APPS)
                self._make_content(meta, "at once")
            elif "deletionTimestamp" in meta and self.lets_go:
                self._make_content(meta, "as the snapshot is deleted")
                self._let_snapshot_go(meta)
        for content in self.store.all(CONTENTS):
            self._run_sidecar(content)
        if deleted and self.loses_answer:
            self.loses_answer = False
            return refusal(504, "Timeout")
        return reply

    def _make_content(self, snapshot, moment):
        if moment == self.moment:
            name = f"snapcontent-{snapshot['uid']}"
            spec = {"deletionPolicy": "Retain", "volumeSnapshotRef": {"uid": self.owner or snapshot["uid"]}}
            self.store.create(CONTENTS, {"metadata": {"name": name, **HELD_BY_CONTROLLER["metadata"]}, "spec": spec})
            self.in_back_end.add(name)
            self.made += 1

    def _let_snapshot_go(self, snapshot):
        name = f"snapcontent-{snapshot['uid']}"
        content = self.store.find(CONTENTS, name)
        if content and self.sees_policy and content["spec"]["deletionPolicy"] == "Delete":
            self.store.patch(CONTENTS, name, {"metadata": {"annotations": {BEING_DELETED: "yes"}}})
            self.store.delete(CONTENTS, name)
        self.store.patch(SNAPSHOTS, snapshot["name"], LET_GO, APPS)

    def _run_sidecar(self, content):
        meta = content["metadata"]
        if "deletionTimestamp" in meta and BEING_DELETED in meta.get("annotations", {}):
            if content["spec"]["deletionPolicy"] == "Delete":
                self.in_back_end.remove(meta["name"])
            self.store.patch(CONTENTS, meta["name"], LET_GO)


def undone(world):
    [outcome] = asyncio.run(world.run(Operation.MOVE))
    assert outcome.status is Status.UNDONE
    return outcome


@pytest.mark.parametrize(
    "habits",
    [
        {"moment": "at once"},
        {"moment": "at once", "sees_policy": False},
        {"moment": "as the snapshot is deleted"},
        {"moment": "as the snapshot is deleted", "loses_answer": True},
    ],
    ids=["in time", "with a stale cache", "late", "late, and an answer is lost"],
)
def test_an_undo_leaves_no_content_and_no_data(habits):
    world = SlowSnapshots(**habits)
    assert undone(world).notes == [] and world.made == len(NAMES)
    assert (world.store.all(SNAPSHOTS), world.store.all(CONTENTS), world.in_back_end) == ([], [], set())


def test_a_content_that_belongs_to_another_snapshot_is_not_touched():
    world = SlowSnapshots("at once", owner="another")
    undone(world)
    assert [content["spec"]["deletionPolicy"] for content in world.store.all(CONTENTS)] == ["Retain"] * len(NAMES)
    assert "deletionTimestamp" not in str(world.store.all(CONTENTS))


def test_a_snapshot_that_does_not_go_is_named_and_does_not_hold_up_the_undo():
    world = SlowSnapshots(None, lets_go=False)
    notes = " ".join(undone(world).notes)
    names = [f"snapcontent-{snapshot['metadata']['uid']}" for snapshot in world.store.all(SNAPSHOTS)]
    assert len(names) == len(NAMES) and all(name in notes for name in names)


def test_a_move_that_succeeds_names_such_snapshots_too():
    class ReadySnapshots(SlowSnapshots):
        _snapshot_and_restore = World._snapshot_and_restore

    world = ReadySnapshots(None, lets_go=False)
    [outcome] = asyncio.run(world.run(Operation.MOVE))
    assert outcome.status is Status.DONE
    assert sum("may be left" in note for note in outcome.notes) == len(world.store.all(SNAPSHOTS)) > 0
