"""A `rebind` command line, as the shared machinery asks it."""

from collections.abc import Mapping

from provisioner.kube.client import Client
from provisioner.repair.rebind.given import GivenVolumes
from provisioner.repair.rebind.planning import Planner
from provisioner.repair.replace.records import Record
from provisioner.repair.replace.replacer import Replacer
from provisioner.repair.swap.outcomes import Job
from provisioner.repair.swap.placement import Placement
from provisioner.volumes.repairs import Operation


class Rebind:
    """`pairs` has a PV's name for each claim's, or "" only to finish a rebind that has begun."""

    operation = Operation.REBIND

    def __init__(self, namespace: str, pairs: Mapping[str, str]) -> None:
        self._namespace = namespace
        self._pairs = pairs

    def continues(self, record: Record) -> bool:
        return record.namespace == self._namespace and any(
            member.incoming and self._pairs.get(member.claim.name) in ("", member.incoming["metadata"]["name"])
            for member in record.members
        )

    async def plan(self, client: Client, placement: Placement) -> list[Job]:
        return Planner(placement, self._namespace, self._pairs).plan()

    def source_for(self, replacer: Replacer, record: Record) -> GivenVolumes:
        return GivenVolumes(replacer, record)
