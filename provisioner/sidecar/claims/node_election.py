"""Per-node mode: the sidecars of all nodes compete for a claim that the scheduler does not place."""

import asyncio
import random
from collections.abc import Callable
from dataclasses import dataclass

from provisioner.csi import csi_pb2 as pb
from provisioner.csi.errors import CallFailed
from provisioner.errors import Refusal
from provisioner.kube.api.resources import CLAIMS
from provisioner.kube.api.types import SELECTED_NODE, Claim, StorageClass
from provisioner.kube.client import Json
from provisioner.kube.workqueue import Requeue
from provisioner.sidecar.context import Context, RetryPolicy
from provisioner.sidecar.informers import OwnNode
from provisioner.topology.requirement import NodeTrouble, requirement
from provisioner.volumes.builder import as_csi, build_request, placement
from provisioner.volumes.wire import capabilities

_MAX_WINS_KEPT = 1000


@dataclass(frozen=True)
class ElectionDelays:
    base: float = 20
    longest: float = 60

    def draw(self, rounds: int, retry_policy: RetryPolicy) -> float:
        """After a round that came to nothing, the driver is asked no more often than a failed claim would ask it."""
        delay: float = random.uniform(0, min(self.base * 2 ** min(rounds, 30), max(self.longest, self.base)))
        if rounds:
            delay += min(retry_policy.first_delay * 2 ** min(rounds - 1, 30), retry_policy.longest_delay)
        return delay


class NodeElection:
    """The first to write its name on the claim wins. Random delays keep most nodes from even trying."""

    def __init__(self, context: Context, node: OwnNode, delays: ElectionDelays) -> None:
        self._context, self._node, self._delays = context, node, delays
        self._due: dict[str, tuple[float, int]] = {}  # By UID: when to bid, and how often we have waited.
        # By UID, the round that we won. A claim comes back if CreateVolume finds no room, perhaps via other nodes.
        self._won: dict[str, int] = {}

    def forget(self, uid: str) -> None:
        self._due.pop(uid, None)

    async def bid(self, claim: Claim, storage_class: StorageClass) -> Requeue | None:
        uid, now = claim.metadata.uid, asyncio.get_running_loop().time()
        if not self._allowed(claim, storage_class):
            return None
        due, rounds = self._due.get(uid, (None, self._won.get(uid, 0)))
        if due is not None and now < due - 0.01:
            return Requeue(due - now)
        if due is not None and await self._has_room(claim, storage_class):
            if await self._context.client.edit(CLAIMS, claim.metadata.name, claim.metadata.namespace, self._taker(uid)):
                self._won[uid] = rounds
                if len(self._won) > _MAX_WINS_KEPT:
                    del self._won[next(iter(self._won))]
            self.forget(uid)
            return Requeue()
        delay = self._delays.draw(rounds, self._context.retry_policy)
        self._due[uid] = now + delay, rounds + 1
        return Requeue(delay)

    def _taker(self, uid: str) -> Callable[[Json], bool]:
        def take(whole: Json) -> bool:
            notes = whole["metadata"].setdefault("annotations", {})
            if whole["metadata"]["uid"] != uid or notes.get(SELECTED_NODE) or whole["spec"].get("volumeName"):
                return False
            notes[SELECTED_NODE] = self._node.name
            return True

        return take

    def _allowed(self, claim: Claim, storage_class: StorageClass) -> bool:
        context = self._context
        if context.options.topology and storage_class.allowed_topologies:
            try:
                here = placement(claim, storage_class)._replace(node=self._node.name)
                requirement(context.informers.index, context.policy, here)
            except NodeTrouble:
                return False
            except Refusal:
                pass  # The winner tells the claim what is wrong.
        return True

    async def _has_room(self, claim: Claim, storage_class: StorageClass) -> bool:
        """True when in doubt: CreateVolume has the last word. A driver may answer without GET_CAPACITY."""
        options = self._context.options
        try:
            order = build_request(claim, as_csi(storage_class, options.driver), options)
            request = pb.GetCapacityRequest(volume_capabilities=capabilities(order), parameters=order.parameters)
            if options.topology:
                request.accessible_topology.segments.update(self._node.topology)
            reply = await self._context.driver.call("GetCapacity", request, pb.GetCapacityResponse)
        except (Refusal, CallFailed):
            return True
        largest = reply.maximum_volume_size.value if reply.HasField("maximum_volume_size") else order.size
        return order.size <= min(reply.available_capacity, largest)
