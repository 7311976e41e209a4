"""The one place that turns a claim's failure into a Warning, a metric and a time to try again."""

import asyncio
import logging
import time
from collections.abc import Callable
from enum import StrEnum

from msgspec import Struct

from provisioner import metrics
from provisioner.csi.errors import CallFailed
from provisioner.errors import Refusal
from provisioner.kube.api.resources import CLAIMS
from provisioner.kube.api.types import SELECTED_NODE, Claim
from provisioner.kube.client import Json
from provisioner.kube.errors import ApiError
from provisioner.kube.workqueue import Requeue
from provisioner.sidecar.claims.advice import Failure, advice, with_pointer
from provisioner.sidecar.context import Context
from provisioner.sidecar.journal.journal import Entry, JournalUnavailable
from provisioner.sidecar.waiting import Waiting, WaitingGauges
from provisioner.topology.requirement import NodeTrouble
from provisioner.volumes.builder import source_of
from provisioner.volumes.volume_request import CLAIM, SNAPSHOT

log = logging.getLogger(__name__)
NODE_PATIENCE_SECONDS = 5  # A node's objects may reach us a moment after the claim that names it.
_TIMER_SLACK_SECONDS = 0.1
_GAUGES = WaitingGauges("claims", "Claims that wait for this sidecar to make their volumes.")


class ClaimReason(StrEnum):
    """Why a claim waits. docs/monitoring.md explains each."""

    IN_PROGRESS = "in_progress"
    DRIVER_ERROR = "driver_error"
    API_ERROR = "api_error"
    REFUSED = "refused"
    TOPOLOGY = "topology"
    CLASS_MISSING = "class_missing"
    JOURNAL = "journal"
    NODE_ELECTION = "node_election"


class Displaced(Refusal):
    def __init__(self, volume_name: str) -> None:
        super().__init__(
            f"A PV named {volume_name} exists, but is for another disk or is being deleted.",
            "The volume gets its PV once that one is gone.",
        )


class Overtaken(Refusal):
    """Ends a try, and is no failure: the next reconcile looks at the claim as it is now."""

    def __init__(self) -> None:
        super().__init__("The claim or its journal entry has changed during this try.", "It is looked at again.")


class _NodeWait(Struct):
    """One claim's trouble with the nodes that the scheduler selects for it."""

    node: str = ""
    since: float | None = None  # When the present node was first found to be hopeless.
    given_back: int = 0


class Failures:
    """`retry` is given the UID of a claim whose node has changed in a way that may end its failure."""

    def __init__(self, context: Context, retry: Callable[[str], None]) -> None:
        self.waiting = Waiting(_GAUGES, ClaimReason)
        self._context = context
        self._retry = retry
        self._clock = asyncio.get_running_loop().time
        self._node_waits: dict[str, _NodeWait] = {}
        self._claims_by_node: dict[str, set[str]] = {}  # By the node's name, or "" for any node.
        context.informers.node_listeners.append(self._node_changed)

    def set_reason(self, uid: str, reason: ClaimReason) -> None:
        if uid in self._context.informers.pending:
            self.waiting.set(uid, reason)

    def forget(self, uid: str) -> None:
        """The claim no longer waits."""
        self.waiting.discard(uid)
        self.node_replaced(uid)
        self._node_waits.pop(uid, None)

    def node_replaced(self, uid: str) -> None:
        wait = self._node_waits.get(uid)
        if wait is None:
            return
        wait.since = None
        if claims := self._claims_by_node.get(wait.node):
            claims.discard(uid)
            if not claims:
                del self._claims_by_node[wait.node]

    async def handle(self, uid: str, failure: Failure, entry: Entry | None = None) -> Requeue:
        context = self._context
        claim = context.informers.pending.get(uid)
        if claim is None:
            self._tell_of_orphan(failure, entry)
            return Requeue()
        message = with_pointer(advice(failure, entry), claim.reference)
        context.events.warning(claim.reference, "ProvisioningFailed", message)
        self._count(claim)
        self.set_reason(uid, _reason_for(failure))
        if isinstance(failure, NodeTrouble):
            return await self._wait_for_node(claim, failure)
        if isinstance(failure, CallFailed) and failure.answered and entry:
            if failure.code == "INVALID_ARGUMENT":
                return Requeue(context.retry_policy.longest_delay, failed=True)
            if failure.code == "RESOURCE_EXHAUSTED":
                await self._leave_full_node(claim, entry)
        return Requeue()

    def _tell_of_orphan(self, failure: Failure, entry: Entry | None) -> None:
        if entry is None:
            log.warning("%s", failure)
        else:
            self._context.events.warning(entry.request.claim, "ProvisioningFailed", advice(failure, entry))

    def _count(self, claim: Claim) -> None:
        """A claim's author chooses its class and its source's kind, so only known ones become labels."""
        source = source_of(claim)
        kind = source.kind if source and source.kind in (CLAIM, SNAPSHOT) else ""
        metrics.PROVISION_FAILED.labels(self._context.informers.class_label(claim.class_name), kind).inc()

    async def _wait_for_node(self, claim: Claim, trouble: NodeTrouble) -> Requeue:
        uid = claim.metadata.uid
        wait = self._node_waits.setdefault(uid, _NodeWait())
        if wait.node != trouble.node:
            self.node_replaced(uid)
            wait.node = trouble.node
        self._claims_by_node.setdefault(trouble.node, set()).add(uid)
        if trouble.give_back_at is None:
            return Requeue()
        if wait.since is None:
            wait.since = self._clock()
        # The scheduler may well select the same node again, so each round takes twice as long as the last.
        longest = self._context.retry_policy.longest_delay
        patience = min(NODE_PATIENCE_SECONDS * 2 ** min(wait.given_back, 30), max(longest, NODE_PATIENCE_SECONDS))
        remaining = max(wait.since + patience - self._clock(), trouble.give_back_at - time.time())
        if remaining > _TIMER_SLACK_SECONDS:
            return Requeue(min(remaining, longest))
        if await self._give_back(claim, trouble.node):
            wait.given_back += 1
            wait.since = None
        return Requeue()

    async def _leave_full_node(self, claim: Claim, entry: Entry) -> None:
        request, requirement = entry.request, entry.requirement
        if request.node and request.topology:
            preferred = [requirement.requisite[requirement.start]] if requirement else []
            self._context.space_changed(request.class_name, preferred)
            await self._give_back(claim, request.node)

    async def _give_back(self, claim: Claim, node: str) -> bool:
        """Takes the selected node off the claim, so that the scheduler chooses again."""

        def unselect(whole: Json) -> bool:
            metadata = whole["metadata"]
            if metadata["uid"] != claim.metadata.uid or whole["spec"].get("volumeName"):
                return False
            return bool(metadata.get("annotations", {}).pop(SELECTED_NODE, None) == node)

        if claim.selected_node != node:
            return False
        return await self._context.client.edit(CLAIMS, claim.metadata.name, claim.metadata.namespace, unselect)

    def _node_changed(self, name: str, reshaped: bool) -> None:
        uids = self._claims_by_node.pop(name, set())
        if reshaped:
            uids |= self._claims_by_node.pop("", set())
        for uid in sorted(uids):
            self._retry(uid)


def _reason_for(failure: Failure) -> ClaimReason:
    match failure:
        case CallFailed():
            return ClaimReason.DRIVER_ERROR
        case ApiError():
            return ClaimReason.API_ERROR
        case NodeTrouble():
            return ClaimReason.TOPOLOGY
        case JournalUnavailable():
            return ClaimReason.JOURNAL
    return ClaimReason.REFUSED
