"""Per-node mode: the sidecars of all nodes compete for a claim that the scheduler does not place.

A node without room waits again, and longer each round. So does one that won a claim and gave it back after
RESOURCE_EXHAUSTED, which lets the others go first.
"""

import asyncio
import random
from typing import NamedTuple

from msgspec import Struct

from provisioner.csi import csi_pb2 as pb
from provisioner.csi.errors import CallFailed
from provisioner.errors import Refusal
from provisioner.kube.api.resources import CLAIMS
from provisioner.kube.api.types import SELECTED_NODE, Claim, StorageClass
from provisioner.kube.client import Json
from provisioner.kube.workqueue import Requeue
from provisioner.sidecar.claims.lookups import LiveLookups
from provisioner.sidecar.context import Context, RetryPolicy
from provisioner.sidecar.informers import OwnNode
from provisioner.volumes.builder import as_csi, build_request
from provisioner.volumes.preparation import may_take_claim
from provisioner.volumes.wire import capabilities

_MAX_WINS_KEPT = 1000
_TIMER_SLACK_SECONDS = 0.01


class ElectionDelays(Struct, frozen=True):
    base: float = 20
    longest: float = 60

    def draw(self, rounds: int, retry_policy: RetryPolicy) -> float:
        """After a round that came to nothing, the driver is asked no more often than a failed claim would ask it."""
        delay: float = random.uniform(0, min(self.base * 2 ** min(rounds, 30), max(self.longest, self.base)))
        if rounds:
            delay += min(retry_policy.first_delay * 2 ** min(rounds - 1, 30), retry_policy.longest_delay)
        return delay


class _Bid(NamedTuple):
    due: float
    rounds: int  # How often we have waited for this claim.


class NodeElection:
    """The first to write its name on the claim wins. Random delays keep most nodes from even trying."""

    def __init__(self, context: Context, node: OwnNode, delays: ElectionDelays) -> None:
        self._context = context
        self._node = node
        self._delays = delays
        self._lookups = LiveLookups(context.client)
        self._bids: dict[str, _Bid] = {}  # By the claim's UID.
        # By UID, the round that we won. A claim comes back if CreateVolume finds no room, perhaps via other nodes.
        self._won: dict[str, int] = {}

    def forget(self, uid: str) -> None:
        self._bids.pop(uid, None)

    async def bid(self, claim: Claim, storage_class: StorageClass) -> Requeue | None:
        """Returns a planned wait, or None if this node cannot serve the claim. Raises Refusal or ApiError."""
        uid = claim.metadata.uid
        if not self._context.driver.present:
            return self._wait_for_the_driver(uid)
        bid = self._bids.get(uid)
        if bid is None:
            return self._wait(uid, self._won.get(uid, 0))
        remaining = bid.due - asyncio.get_running_loop().time()
        if remaining > _TIMER_SLACK_SECONDS:
            return Requeue(remaining)
        if not await self._may_take(claim, storage_class):
            return None
        if not await self._has_room(claim, storage_class):
            return self._wait(uid, bid.rounds)
        if not self._context.driver.present:
            return self._wait_for_the_driver(uid)
        if await self._take(claim):
            self._won[uid] = bid.rounds
            if len(self._won) > _MAX_WINS_KEPT:
                del self._won[next(iter(self._won))]
        self.forget(uid)
        # The watch will show who has won. This is for a claim that is given back before it does.
        return Requeue(self._context.retry_policy.first_delay)

    def _wait_for_the_driver(self, uid: str) -> Requeue:
        """A claim that this node took now would be stuck on it. The back-off ends when the driver returns."""
        self.forget(uid)
        return Requeue()

    def _wait(self, uid: str, rounds: int) -> Requeue:
        delay = self._delays.draw(rounds, self._context.retry_policy)
        if uid in self._context.informers.pending:
            self._bids[uid] = _Bid(asyncio.get_running_loop().time() + delay, rounds + 1)
        return Requeue(delay)

    async def _take(self, claim: Claim) -> bool:
        def select(whole: Json) -> bool:
            annotations = whole["metadata"].setdefault("annotations", {})
            taken = annotations.get(SELECTED_NODE) or whole["spec"].get("volumeName")
            if taken or whole["metadata"]["uid"] != claim.metadata.uid:
                return False
            annotations[SELECTED_NODE] = self._node.name
            return True

        return await self._context.client.edit(CLAIMS, claim.metadata.name, claim.metadata.namespace, select)

    async def _may_take(self, claim: Claim, storage_class: StorageClass) -> bool:
        context = self._context
        index = context.informers.index
        return await may_take_claim(
            self._node.name, claim, storage_class, context.options, context.policy, index, self._lookups
        )

    async def _has_room(self, claim: Claim, storage_class: StorageClass) -> bool:
        """True when in doubt: CreateVolume has the last word. A driver may answer without GET_CAPACITY."""
        options = self._context.options
        try:
            volume = build_request(claim, as_csi(storage_class, options.driver), options)
            request = pb.GetCapacityRequest(volume_capabilities=capabilities(volume), parameters=volume.parameters)
            if options.topology:
                request.accessible_topology.segments.update(self._node.topology)
            reply = await self._context.driver.call("GetCapacity", request, pb.GetCapacityResponse)
        except Refusal:
            return True
        except CallFailed as failure:
            # The driver may have frozen a moment ago, and not count as away yet.
            return failure.answered or await self._context.driver.answers_probe()
        largest = reply.maximum_volume_size.value if reply.HasField("maximum_volume_size") else volume.size
        return volume.size <= min(reply.available_capacity, largest)
