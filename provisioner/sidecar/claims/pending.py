"""Whether a claim still waits for its volume. The cache answers, unless there is a reason to doubt it.

A late cache must not get a second volume made for a claim that has had one, or a PV written for a disk that its owner
has since chosen to keep.
"""

import asyncio
import time

from provisioner.kube.api.resources import CLAIMS, VOLUMES
from provisioner.kube.api.types import Claim, Object, Reference
from provisioner.sidecar.context import Context
from provisioner.volumes.claims import is_pending, needs_volume

_HEARTBEAT_SECONDS = 5
# A watch whose connection has died in a pause is replaced after 100 s of silence.
_DOUBT_AFTER_PAUSE_SECONDS = 120


class PauseDetector:
    """Notices that the process was stopped or its machine suspended. Another sidecar may have served meanwhile."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._last_beat = time.time()
        self._woke_at = float("-inf")
        self._beat()

    def was_paused_lately(self) -> bool:
        # Only the wall clock counts a suspension. If it is merely set, a few needless reads follow.
        if abs(time.time() - self._last_beat) > 2 * _HEARTBEAT_SECONDS:
            self._woke_at = self._loop.time()
        return self._loop.time() - self._woke_at < _DOUBT_AFTER_PAUSE_SECONDS

    def _beat(self) -> None:
        self.was_paused_lately()
        self._last_beat = time.time()
        self._loop.call_later(_HEARTBEAT_SECONDS, self._beat)


class PendingClaims:
    """Every coroutine raises ApiError."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._informers = context.informers
        self._doubted: set[str] = set()  # The cache shows them waiting, though they may have had a PV.
        # An elected leader that was paused has lost its Lease, and exits.
        self._pauses = None if context.journal.election else PauseDetector()

    def doubt(self, uid: str) -> None:
        if uid in self._informers.pending:
            self._doubted.add(uid)

    def forget(self, uid: str) -> None:
        self._doubted.discard(uid)

    def waits_by_trusted_cache(self, uid: str) -> bool:
        """Whether the cache shows the claim waiting without a PV, and can be believed."""
        claim = self._informers.pending.get(uid)
        return claim is not None and not self._has_volume(claim) and not self._is_doubted(uid)

    async def claim_if_waiting(self, uid: str) -> Claim | None:
        """The claim, if it is not bound and is ours to serve."""
        claim = self._informers.pending.get(uid)
        if claim is None or not self._is_doubted(uid):
            return claim
        live = await self.read(claim.reference)
        if live is None or not needs_volume(live):
            self.doubt(uid)
            return None
        return self._informers.pending.get(uid)

    async def claim_to_serve(self, uid: str) -> Claim | None:
        """The same, if its PV has not been written either."""
        claim = self._informers.pending.get(uid)
        if claim is None or self._has_volume(claim):
            return None
        if not self._is_doubted(uid):
            return claim
        if await self._context.client.get(VOLUMES, Object, self._context.options.naming.name(claim.reference)):
            return None
        if claim := await self.claim_if_waiting(uid):
            self._doubted.discard(uid)
        return claim

    async def waits_by_api_server(self, reference: Reference) -> bool:
        """By the API server's word, whatever the cache says."""
        claim, own_node = await self.read(reference), self._informers.own_node
        return claim is not None and is_pending(claim, self._context.options.driver, own_node.name if own_node else "")

    async def read(self, reference: Reference) -> Claim | None:
        """From the API server. A claim that was created again under the same name is another claim."""
        claim = await self._context.client.get(CLAIMS, Claim, reference.name, reference.namespace)
        return claim if claim and claim.metadata.uid == reference.uid else None

    def _has_volume(self, claim: Claim) -> bool:
        """A PV of another name that is reserved for the claim does not count, since it may be unfit to bind."""
        reserved = self._informers.volumes_by_claim.get(claim.metadata.uid)
        return reserved is not None and self._context.options.naming.name(claim.reference) in reserved

    def _is_doubted(self, uid: str) -> bool:
        was_paused = self._pauses is not None and self._pauses.was_paused_lately()
        return uid in self._doubted or was_paused or self._informers.claims.trouble is not None
