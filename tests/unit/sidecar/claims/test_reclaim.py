"""The decision whether a disk without a PV is deleted."""

import itertools

import pytest

from provisioner.sidecar.claims.reclaim import DiskEvidence, decide, only_we_led
from provisioner.sidecar.journal.format import Record
from tests.harness.journal import volume_request

HOUR = 3600
UNMARKED = DiskEvidence(reclaim_policy="Delete", marked=False)
YOUNG = {"succeeded_event": False, "seconds_since_claim_waited": 60}
CHOICES = {
    "reclaim_policy": ["Delete", "Retain", "Recycle"],
    **dict.fromkeys(
        ["claim_never_bound", "kept_before", "seen_unused", "marked", "claim_has_other_disk"], (False, True)
    ),
    "made_in_this_term": (False, True),
    **dict.fromkeys(["volume_in_history", "succeeded_event", "only_we_led"], (False, True, None)),
    "seconds_since_claim_waited": [60, 2 * HOUR],
}
EVERY_CASE = [DiskEvidence(**dict(zip(CHOICES, row, strict=True))) for row in itertools.product(*CHOICES.values())]


@pytest.mark.parametrize(
    ("known", "deletes"),
    [
        ({}, False),
        ({"claim_never_bound": True, "marked": True, "kept_before": True}, True),
        ({"seen_unused": True, "succeeded_event": True}, True),
        ({"seen_unused": True, "kept_before": True}, False),
        ({"being_deleted": True, "marked": True}, True),
        ({"being_deleted": True, "kept_before": True}, False),
        ({"made_in_this_term": True}, True),
        ({"made_in_this_term": True, "marked": True}, False),
        ({"claim_has_other_disk": True, "volume_in_history": True}, True),
        ({"claim_has_other_disk": True, "marked": True}, False),
        ({"volume_in_history": False, "marked": True, "only_we_led": False}, True),
        ({"volume_in_history": False, "succeeded_event": True}, False),
        ({"volume_in_history": True, "only_we_led": True}, False),
        ({"only_we_led": True}, True),
        ({"only_we_led": True, "marked": True}, False),
        ({"only_we_led": True, "succeeded_event": True}, False),
        (YOUNG, True),
        (YOUNG | {"marked": True}, False),
        (YOUNG | {"only_we_led": False}, False),
        (YOUNG | {"succeeded_event": None}, False),
        (YOUNG | {"seconds_since_claim_waited": HOUR}, True),
        (YOUNG | {"seconds_since_claim_waited": HOUR + 1}, False),
        (YOUNG | {"seconds_since_claim_waited": -60}, True),
        (YOUNG | {"seconds_since_claim_waited": -61}, False),
    ],
    ids=str,
)
def test_a_disk_of_a_delete_class_goes_only_with_evidence(known, deletes):
    assert decide(UNMARKED._replace(**known)).deletes is deletes


def test_the_default_is_to_keep_and_each_verdict_to_keep_has_a_reason():
    assert not decide(DiskEvidence(reclaim_policy="Delete", only_we_led=True)).deletes
    for evidence in (DiskEvidence(claim_never_bound=True), *EVERY_CASE):
        verdict = decide(evidence)
        assert verdict.deletes != bool(verdict.because)
        assert evidence.reclaim_policy == "Delete" or verdict.policy == "Retain"


@pytest.mark.parametrize("sign_of_use", ["kept_before", "marked", "volume_in_history", "succeeded_event"])
def test_a_sign_of_use_never_turns_keeping_into_deleting(sign_of_use):
    for evidence in EVERY_CASE:
        assert decide(evidence._replace(**{sign_of_use: True})).deletes <= decide(evidence).deletes


@pytest.mark.parametrize(
    ("term", "lease_created", "expected"),
    [
        pytest.param(3, 0, True, id="within our run"),
        pytest.param(2, 0, False, id="another has led since"),
        pytest.param(7, 0, False, id="a term that this Lease has not reached"),
        pytest.param(None, 0, None, id="written without an election"),
        pytest.param(3, 1060, True, id="the clocks differ a little"),
        pytest.param(3, 1061, None, id="older than the Lease"),
    ],
)
def test_the_leaders_lease_vouches_only_for_entries_of_its_unbroken_run(term, lease_created, expected):
    assert only_we_led(Record(volume_request(), None, 1000, term), range(3, 6), lease_created) is expected
