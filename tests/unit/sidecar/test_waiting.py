import time
from enum import StrEnum

from prometheus_client import REGISTRY

from provisioner.sidecar.waiting import Waiting, WaitingGauges

GAUGES = WaitingGauges("things", "Things that wait.")


class Reason(StrEnum):
    QUEUED = "queued"
    FAILING = "failing"


def served(suffix=""):
    name = f"csi_provisioner_things_waiting{suffix}"
    return [REGISTRY.get_sample_value(name, {"reason": reason}) for reason in ("queued", "failing")]


def test_a_key_counts_under_one_reason_and_keeps_its_age_when_that_changes():
    waiting = Waiting(GAUGES, Reason)
    assert served() == served("_oldest_age_seconds") == [0, 0]

    waiting.set("old", Reason.QUEUED, since=time.time() - 3600)
    waiting.set("new", Reason.QUEUED)
    waiting.set("old", Reason.FAILING)
    assert served() == [1, 1]
    assert [age // 3600 for age in served("_oldest_age_seconds")] == [0, 1]

    waiting.discard("old")
    waiting.discard("never-seen")
    assert served() == [1, 0]
    assert served("_oldest_age_seconds")[1] == 0
