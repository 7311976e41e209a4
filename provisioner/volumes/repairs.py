"""The marks that `move`, `rebind` and `upgrade-volumes` leave on claims and PVs, and how to spell those commands. Pure.

A claim's owner can write any mark on it. So a mark says only which command is at work, and the command that finishes
the work takes everything else from its own record.
"""

import shlex
from enum import StrEnum
from typing import NamedTuple

from provisioner.kube.api.types import Claim, Volume

# On a claim and its PV, from the first write to the last. The value is an Operation.
REPAIR = "csi-provisioner/repair"
# Beside it: which of the operation's PVs this is, or which of them the claim was last told of.
REPAIR_STEP = "csi-provisioner/repair-step"
# The key in the node affinity of a held PV, which admits no node.
HELD = "csi-provisioner/held"
# On a PV that `rebind` has given its claim's volume name: the name that it had before.
FORMER_NAME = "csi-provisioner/former-name"
# Release 0.1.0 marked a PV in conversion with this annotation, and held it by this value of the region label.
OLD_CONVERSION = "csi-provisioner/conversion"
OLD_HOLD_REGION = "csi-provisioner-converting"


class Operation(StrEnum):
    MOVE = "move"
    REBIND = "rebind"
    CONVERSION = "conversion"


class Repair(NamedTuple):
    """An operation that is running or was interrupted. While it still runs, `command` only says so."""

    operation: Operation
    command: str


def repair_of(obj: Claim | Volume) -> Repair | None:
    """Ask this of a claim as well as of its PV, which is missing for a moment while it is replaced."""
    annotations = obj.metadata.annotations
    if isinstance(obj, Volume) and OLD_CONVERSION in annotations:
        operation = Operation.CONVERSION
    elif annotations.get(REPAIR) in tuple(Operation):
        operation = Operation(annotations[REPAIR])
    else:
        return None
    claim = obj.reference if isinstance(obj, Claim) else obj.spec.claim_ref
    if claim is None:
        return Repair(operation, _command("upgrade-volumes", f"pv/{obj.metadata.name}", "--vendor-keys", "--apply"))
    return Repair(operation, finishing_command(operation, claim.namespace, claim.name))


def finishing_command(operation: Operation, namespace: str, claim: str) -> str:
    if operation is Operation.CONVERSION:
        return _command("upgrade-volumes", f"pvc/{claim}", "-n", namespace, "--vendor-keys", "--apply")
    return _command(operation, f"pvc/{claim}", "-n", namespace, "--apply")


def move_command(namespace: str, claim: str, zone: str = "", class_name: str = "") -> str:
    """It shows the plan, and changes nothing until --apply is added. Without a zone, `move` picks one."""
    flags = [f"--{name}={value}" for name, value in (("to-zone", zone), ("class", class_name)) if value]
    return _command("move", f"pvc/{claim}", "-n", namespace, *flags)


def rebind_command(namespace: str, claim: str, volume: str, *more: tuple[str, str]) -> str:
    """It shows the plan, and changes nothing until --apply is added. `more` are other claims, each with its PV."""
    pairs = [word for pair in ((claim, volume), *more) for word in (f"pvc/{pair[0]}", f"pv/{pair[1]}")]
    return _command("rebind", *pairs, "-n", namespace)


def _command(*words: str) -> str:
    return shlex.join(("csi-provisioner", *words))
