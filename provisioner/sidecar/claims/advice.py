"""A failure to provision, in words that say what to change."""

from provisioner.csi.errors import CallFailed
from provisioner.errors import Refusal
from provisioner.kube.api.types import Reference
from provisioner.kube.errors import ApiError
from provisioner.kube.events import MAX_MESSAGE
from provisioner.sidecar.journal.entry import State
from provisioner.sidecar.journal.journal import Entry

Failure = Refusal | CallFailed | ApiError
_MAX_DETAIL = 500
_MAX_HANDLE = 128  # The CSI specification's limit for a string.
_REMEDIES = {
    "ALREADY_EXISTS": "A volume of this name exists with other properties. Create the claim again.",
    "DEADLINE_EXCEEDED": "The same request is sent again. If the driver is always this slow, raise --timeout.",
    "INVALID_ARGUMENT": "Correct the class or the claim: either change is tried at once.",
    "NOT_FOUND": "Check that the data source still exists in the storage system.",
    "OUT_OF_RANGE": "Ask for a size that this class supports.",
    "PERMISSION_DENIED": "Check the driver's credentials.",
    "RESOURCE_EXHAUSTED": "Free space or quota there, or let the pod run elsewhere.",
    "UNAUTHENTICATED": "Check the driver's credentials.",
}


def advice(failure: Failure, entry: Entry | None) -> str:
    """If the entry outlives the failure, the text names its volume, however long the error is."""
    if isinstance(failure, CallFailed):
        usual = "The driver's log may say more." if failure.final else "The same request is sent again."
        remedy = (
            _REMEDIES.get(failure.code, usual) if failure.answered or failure.code == "DEADLINE_EXCEEDED" else usual
        )
        text = f"{_shortened(failure)} {remedy}"
    elif isinstance(failure, ApiError):
        text = _shortened(failure)
    else:
        text = str(failure)
    if entry is None or entry.state is State.ENDED:
        return text
    if entry.handle:
        disk = f"Volume {entry.request.name} ({entry.handle[:_MAX_HANDLE]}) exists and has no PV yet"
        return f"{disk}, so its call stays in the journal and is repeated. {text}"
    return f"{text[: _MAX_DETAIL + 150]} Volume {entry.request.name} may exist, so its call stays in the journal."


def with_pointer(text: str, claim: Reference | None) -> str:
    """The API server allows no character in these names that a shell would take amiss."""
    pointer = f" See: csi-provisioner explain pvc/{claim.name} -n {claim.namespace}" if claim else ""
    return text[: MAX_MESSAGE - len(pointer)] + pointer


def _shortened(failure: Failure) -> str:
    return f"{str(failure)[:_MAX_DETAIL].rstrip('.')}."
