"""Turns what other programs have said about an object into a problem with a remedy.

This is the one place that reads prose: events and conditions have no other field that tells their cause. A message that
is not recognized still makes the object stuck, and only gets a more general remedy.
"""

import re
from collections.abc import Iterable

from provisioner.diagnose.reports import Problem
from provisioner.kube.api.types import Event

_OUR_POINTER = re.compile(r" ?See: csi-provisioner explain .*")
_IDENTIFIER = re.compile(r"[\w-]*(?:[0-9a-f]{8}-[0-9a-f]{4}|(?=[a-f]*[0-9])[0-9a-f]{12})[\w-]*", re.IGNORECASE)
_WORD = re.compile(r"[\w.-]*\w")
_NODE_COUNTS = re.compile(r"\d+/\d+ nodes are available: |\b\d+ | preemption: .*")
_MOUNT_OPTIONS = re.compile(r"(?<=\s-o )\S+")
_MAX_MESSAGE = 1024
_SEE_LOGS = "See the logs of the sidecar and the driver."
# The first pattern that is found in a message gives its remedy.
_REMEDIES = {
    r"secret.*(not found|does not exist)": "Create that Secret, or correct its name and namespace where it is named.",
    r"secret.*forbidden": "Give the service account that is named there permission to get that Secret.",
    r"multi-attach": "Stop the pod that uses the volume on another node, or wait until it is detached there.",
    r"(exceeded|failed) quota": "Raise the limit in the ResourceQuota that is named there, or ask for less.",
    r"(maximum|minimum) \S+ usage per": "Ask for an amount that the namespace's LimitRange allows, or change that.",
    r"admission webhook|admissionpolicy|violates podsecurity": "Meet the admission policy that is named there.",
    r"snapshot class": "Create that VolumeSnapshotClass, or take the snapshot again with a class that exists.",
    r"offline expansion": "Stop the pods that use the claim until the volume has grown.",
    r"quota|resource_?exhausted|(out of|not enough|insufficient) (space|capacity)": (
        "Free space or quota in the storage system, or ask for less."
    ),
    r"permission_?denied|unauthenticated|unauthorized|access ?denied": "Check the driver's credentials and rights.",
    r"invalid_?argument|(invalid|unknown|unsupported) (parameter|option)": (
        "Correct what the driver names, in the class's parameters or in the claim. "
        "Parameters cannot be edited, so create the class again."
    ),
    r"not found in the list of registered csi drivers|does not contain driver": (
        "Run the driver's node plugin on the pod's node."
    ),
    r"deadline_? ?exceeded|timed out": "See the driver's log for what takes so long.",
    r"max volume count": "Add a node, move pods with volumes off the nodes, or give the pod fewer volumes.",
    r"insufficient |too many pods": "Lower the pod's requests, or add a node.",
    r"free ports": "Use another host port, or add a node.",
}


def quoted(message: str) -> str:
    """On one line, without the options of a failed mount command, and without our sidecar's advice to run `explain`."""
    line = _OUR_POINTER.sub("", " ".join(message[:_MAX_MESSAGE].split()))
    return _MOUNT_OPTIONS.sub("…", line).rstrip(".")


def is_summary(event: Event) -> bool:
    """The kubelet repeats this one between the warnings that tell why a volume is not mounted."""
    return event.message.startswith("Unable to attach or mount volumes") and "timed out waiting" in event.message


def remedy_for(message: str, otherwise: str = _SEE_LOGS) -> str:
    text = quoted(message)
    return next((remedy for pattern, remedy in _REMEDIES.items() if re.search(pattern, text, re.IGNORECASE)), otherwise)


def without_names(message: str, names: Iterable[str]) -> str:
    """The message as it would read for any object: without these names, and without ids of requests and volumes."""
    own = set(names)
    return _WORD.sub(lambda word: "…" if word[0] in own else word[0], _IDENTIFIER.sub("…", quoted(message)))


def from_event(event: Event, names: Iterable[str], otherwise: str = _SEE_LOGS) -> Problem:
    """`names` are those of the object and its parts."""
    return Problem(
        f"Its last warning is {event.reason}: {quoted(event.message)}.",
        remedy_for(event.message, otherwise),
        f"{event.reason}: {without_names(event.message, names)}.",
    )


def from_scheduler(scheduler: str, message: str, names: Iterable[str]) -> Problem:
    otherwise = f"Act on that message. If it is out of date, check that {scheduler} runs."
    general = _NODE_COUNTS.sub("", without_names(message, names)).rstrip(".")
    return Problem(
        f"The scheduler {scheduler} refuses it: {quoted(message)}.",
        remedy_for(message, otherwise),
        f"The scheduler {scheduler} refuses the pod: {general}.",
    )
