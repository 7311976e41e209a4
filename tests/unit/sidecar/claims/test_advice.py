"""What a failed call means for its entry, and what the claim's owner is told of it."""

from types import SimpleNamespace

import pytest

from provisioner.csi.errors import CallFailed
from provisioner.errors import Refusal
from provisioner.kube.api.types import Reference
from provisioner.kube.events import MAX_MESSAGE
from provisioner.sidecar.claims.advice import advice, with_pointer
from provisioner.sidecar.claims.calls import outcome_of
from provisioner.sidecar.journal.entry import Outcome, State
from tests.harness.journal import volume_request


@pytest.mark.parametrize(
    ("code", "how", "outcome", "remedy"),
    [
        ("UNAVAILABLE", {"sent": False}, Outcome.NOT_SENT, "is sent again."),
        ("ABORTED", {}, Outcome.UNKNOWN, "is sent again."),
        ("DEADLINE_EXCEEDED", {"answered": False}, Outcome.UNKNOWN, "raise --timeout."),
        ("RESOURCE_EXHAUSTED", {"answered": False}, Outcome.UNKNOWN, "is sent again."),
        ("RESOURCE_EXHAUSTED", {}, Outcome.REFUSED, "run elsewhere."),
        *((code, {}, Outcome.INTERNAL_ERROR, "log may say more.") for code in ("INTERNAL", "UNKNOWN", "DATA_LOSS")),
    ],
)
def test_a_status_counts_only_if_the_driver_gave_it(code, how, outcome, remedy):
    failure = CallFailed("CreateVolume", code, "scripted", **how)
    assert outcome_of(failure) is outcome and advice(failure, None).endswith(remedy)


@pytest.mark.parametrize(
    ("state", "handle", "words"),
    [(State.OPEN, "", "pvc-1 may exist"), (State.PARKED, "disk-1", "pvc-1 (disk-1) exists"), (State.ENDED, "", None)],
)
def test_a_volume_is_named_only_if_its_entry_outlives_the_failure(state, handle, words):
    text = advice(
        Refusal("No.", "Retry."), SimpleNamespace(state=state, handle=handle, request=volume_request(uid="1"))
    )
    assert words in text if words else "pvc-1" not in text


def test_the_pointer_to_explain_survives_a_long_message():
    text = with_pointer("x" * 10_000, Reference(namespace="apps", name="data"))
    assert len(text) == MAX_MESSAGE and text.endswith("explain pvc/data -n apps")
