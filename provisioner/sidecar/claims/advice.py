"""A failure to provision, in words that say what to change."""

from provisioner.csi.errors import CallFailed
from provisioner.errors import Refusal
from provisioner.kube.api.types import Reference
from provisioner.kube.errors import ApiError
from provisioner.kube.events import MAX_MESSAGE
from provisioner.sidecar.journal.entries import Entry

_MAX_DETAIL = 500
_BY_CODE = {
    "ALREADY_EXISTS": "A volume of this name exists with other properties. Create the claim again.",
    "DEADLINE_EXCEEDED": "The same request is sent again. If the driver is always this slow, raise --timeout.",
    "INVALID_ARGUMENT": "Correct the class or the claim: either change is tried at once.",
    "NOT_FOUND": "Check that the data source still exists in the storage system.",
    "OUT_OF_RANGE": "Ask for a size that this class supports.",
    "PERMISSION_DENIED": "Check the driver's credentials.",
    "RESOURCE_EXHAUSTED": "Free space or quota there, or let the pod run elsewhere.",
    "UNAUTHENTICATED": "Check the driver's credentials.",
}


def advice(failure: Refusal | CallFailed | ApiError, kept: Entry | None) -> str:
    """`kept` is the journal entry, if it outlives the failure."""
    text = str(failure)
    if isinstance(failure, CallFailed):
        usual = "The driver's log may say more." if failure.final else "The same request is sent again."
        text = f"{text[:_MAX_DETAIL].rstrip('.')}. {_BY_CODE.get(failure.code, usual)}"
    elif isinstance(failure, ApiError):
        text = f"{text[:_MAX_DETAIL].rstrip('.')}."
    if kept and kept.parked:
        text += f" Volume {kept.order.name} may exist, so its call stays in the journal and is repeated."
    return text


def with_pointer(text: str, claim: Reference | None) -> str:
    """The API server allows no character in these names that a shell would take amiss."""
    pointer = f" See: csi-provisioner explain pvc/{claim.name} -n {claim.namespace}" if claim else ""
    return text[: MAX_MESSAGE - len(pointer)] + pointer
