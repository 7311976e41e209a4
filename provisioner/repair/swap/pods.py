"""Stops the pods of some claims, by eviction alone, and sees their successors come."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

import msgspec

from provisioner.errors import Refusal
from provisioner.kube.api.pods import Pod
from provisioner.kube.api.resources import ATTACHMENTS, PODS
from provisioner.kube.api.types import Attachment, Owner
from provisioner.kube.errors import Conflict, NotFound, TooManyRequests
from provisioner.repair.replace.records import Member
from provisioner.repair.replace.replacer import Replacer, subresource
from provisioner.repair.swap.attempt import Attempt


def controller_of(pod: Pod) -> Owner | None:
    return next((owner for owner in pod.metadata.owner_references if owner.controller), None)


def is_ready(pod: Pod) -> bool:
    ready = any((each.type, each.status) == ("Ready", "True") for each in pod.status.conditions)
    return ready and not pod.metadata.deletion_timestamp


def must_stop(pod: Pod) -> bool:
    """A pod without a node only waits."""
    return bool(pod.spec.node_name) and not pod.finished and not pod.metadata.deletion_timestamp


def check_comes_back(pods: Iterable[Pod]) -> None:
    for pod in filter(must_stop, pods):
        name, owner = pod.metadata.name, controller_of(pod)
        if owner is None or owner.kind == "Node":
            raise Refusal(
                f"Pod {name} has no controller, so nothing would create it again after its eviction.",
                "Stop that pod yourself, and run this again.",
            )
        if owner.kind == "Job":
            raise Refusal(
                f"Pod {name} belongs to Job {owner.name}, which would count its eviction as a failure.",
                "Wait for the Job to end or suspend it, and run this again.",
            )


class Pods:
    """Those that use the members' claims."""

    def __init__(self, replacer: Replacer, members: Sequence[Member]) -> None:
        self._client = replacer.client
        self._persist = replacer.persist
        self._namespace = members[0].claim.namespace
        self._claims = {member.claim.name for member in members}
        self._volumes = {member.name for member in members}

    async def read(self) -> list[Pod]:
        pods = await self._persist(self._client.list_all, PODS, Pod, self._namespace)
        return [pod for pod in pods if not pod.finished and not self._claims.isdisjoint(pod.claim_names)]

    async def wait_until_evictable(self, attempt: Attempt) -> None:
        async def budgets_allow() -> bool:
            pods = await self.read()
            check_comes_back(pods)
            return all([await self._evict(attempt, pod, dry_run=True) for pod in filter(must_stop, pods)])

        await attempt.until("asking whether the pods may be evicted", budgets_allow)

    async def drain(self, attempt: Attempt, activity: str = "stopping the pods") -> None:
        """For held PVs. Returns once no pod with a node, and no attachment, has been seen in one round.

        A pod that names its node gets there despite the hold. It cannot mount the volume, but it does get it attached.
        """

        async def evict(pod: Pod) -> None:
            if await self._evict(attempt, pod, dry_run=False):
                evicted.append(pod)
            elif any(map(is_ready, evicted)):  # Its successor is held, so the budget would never recover.
                raise Refusal(
                    f"A PodDisruptionBudget does not let pod {pod.metadata.name} be down together with pod "
                    f"{evicted[0].metadata.name}, and both use the claims.",
                    "Widen the budget, or scale the workload down, and run this again.",
                )

        async def is_drained() -> bool:
            placed = [pod for pod in await self.read() if pod.spec.node_name]
            for pod in placed:
                if must_stop(pod):
                    await evict(pod)
                else:
                    attempt.note_obstacle(f"Pod {pod.metadata.name} is terminating on node {pod.spec.node_name}.")
            if placed:
                return False
            attached = await self._attachments(attached_before)
            attached_before[:] = attached
            for attachment in attached[:1]:
                attempt.note_obstacle(f"The volume is still attached to node {attachment.spec.node_name}.")
            return not attached

        evicted: list[Pod] = []
        attached_before: list[Attachment] = []
        await attempt.until(activity, is_drained)

    async def _attachments(self, known: list[Attachment]) -> list[Attachment]:
        """A cluster can have very many, so all are listed only once the known ones have gone."""
        if left := [each for each in known if await self._client.get(ATTACHMENTS, Attachment, each.metadata.name)]:
            return left
        everything = await self._client.list_all(ATTACHMENTS, Attachment)
        return [each for each in everything if each.spec.source.persistent_volume_name in self._volumes]

    async def _evict(self, attempt: Attempt, pod: Pod, *, dry_run: bool) -> bool:
        """False if a disruption budget does not allow it now."""
        meta = pod.metadata
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": meta.name, "namespace": meta.namespace},
            "deleteOptions": {"preconditions": {"uid": meta.uid}},
        }
        target = subresource(PODS, meta.name, "eviction")
        try:
            with suppress(NotFound, Conflict):  # The pod has gone, and the next round sees its successor.
                await self._client.create(target, msgspec.Raw, eviction, meta.namespace, dry_run=dry_run)
        except TooManyRequests:
            attempt.note_obstacle(f"A PodDisruptionBudget does not allow the eviction of pod {meta.name}.")
            return False
        return True
