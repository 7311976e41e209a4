"""A `move` command line, as the shared machinery asks it."""

from contextlib import suppress

from provisioner.kube.api.resources import SNAPSHOT_CLASSES
from provisioner.kube.client import Client
from provisioner.kube.errors import NotFound
from provisioner.repair.move.copies import Copies
from provisioner.repair.move.eligibility import SnapshotClass
from provisioner.repair.move.planning import Planner, Wish
from provisioner.repair.replace.records import Record
from provisioner.repair.replace.replacer import Replacer
from provisioner.repair.swap.outcomes import Job
from provisioner.repair.swap.placement import Placement
from provisioner.volumes.repairs import Operation


class Move:
    operation = Operation.MOVE

    def __init__(self, wish: Wish) -> None:
        self._wish = wish

    def continues(self, record: Record) -> bool:
        """A flag that is left out agrees with any record."""
        wish, target = self._wish, record.target
        named = [member for member in record.members if wish.claims.has(record.namespace, member.claim.name)]
        return bool(
            named
            and target
            and wish.to_zone in ("", target.zone)
            and wish.from_zone in ("", *target.from_zones)
            and wish.class_name in ("", *(member.class_name for member in named))
        )

    async def plan(self, client: Client, placement: Placement) -> list[Job]:
        classes: list[SnapshotClass] = []
        with suppress(NotFound):  # The kind is not installed.
            classes = await client.list_all(SNAPSHOT_CLASSES, SnapshotClass)
        return Planner(placement, classes, self._wish).plan()

    def source_for(self, replacer: Replacer, record: Record) -> Copies:
        return Copies(replacer, record)
