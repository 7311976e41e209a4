"""A move, a rebind or a conversion that is under way. Until it ends, its claim and PV are not what they seem."""

from provisioner.diagnose.reports import Problem
from provisioner.kube.api.types import Claim, Volume
from provisioner.volumes.repairs import repair_of


def repair_problem(*objects: Claim | Volume | None) -> Problem | None:
    """Nothing in the cluster tells a command that still runs from one that was killed, so both count as stuck."""
    for obj in objects:
        if obj and (repair := repair_of(obj)):
            title = f"{'claim' if isinstance(obj, Claim) else 'PV'} {obj.metadata.name}"
            return Problem(
                f"A {repair.operation} of {title} is under way, or was interrupted. Its pods may be held.",
                f"If that command no longer runs, finish it with `{repair.command}`. Delete nothing by hand.",
                f"A {repair.operation} of the volume is under way, or was interrupted.",
            )
    return None
