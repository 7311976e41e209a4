"""Which pods and VolumeAttachments use a PV."""

import asyncio
from collections import defaultdict
from enum import Enum, auto
from typing import NamedTuple

from provisioner.kube.api.pods import Pod
from provisioner.kube.api.resources import ATTACHMENTS, PODS
from provisioner.kube.api.types import Attachment, Volume
from provisioner.kube.client import Client
from provisioner.kube.informer import Informer, key_of
from provisioner.shared_listing import SharedListing

_UNFINISHED_PODS = {"fieldSelector": "status.phase!=Succeeded,status.phase!=Failed"}


class Use(Enum):
    RUNNING = auto()  # A pod that has a node.
    SCHEDULING = auto()  # A pod that the scheduler may be about to bind.
    ENDING = auto()  # A pod that is being deleted, or an attachment: these go by themselves once no pod runs.


class User(NamedTuple):
    """`targets` are claims, as NAMESPACE/NAME, or PVs, by name."""

    description: str
    uid: str
    use: Use
    targets: tuple[str, ...]


def _pod_user(pod: Pod) -> User | None:
    """A pod that the scheduler has turned down uses nothing. It may well be waiting for this very conversion."""
    meta = pod.metadata
    turned_down = any(each.type == "PodScheduled" and each.status == "False" for each in pod.status.conditions)
    if pod.finished or not pod.claim_names or (turned_down and not pod.spec.node_name):
        return None
    if meta.deletion_timestamp:
        use = Use.ENDING
    elif pod.spec.node_name:
        use = Use.RUNNING
    else:
        use = Use.SCHEDULING
    claims = tuple(key_of(name, meta.namespace) for name in pod.claim_names)
    return User(f"pod {meta.name}", meta.uid, use, claims)


def _attachment_user(attachment: Attachment) -> User:
    volume_name = attachment.spec.source.persistent_volume_name
    return User(f"attached to {attachment.spec.node_name}", attachment.metadata.uid, Use.ENDING, (volume_name,))


def _targets_of(volume: Volume) -> list[str]:
    claim = volume.spec.claim_ref
    return [volume.metadata.name, *([key_of(claim.name, claim.namespace)] if claim else [])]


def describe_users(users: frozenset[User]) -> str:
    return ", ".join(sorted((user.description for user in users), reverse=True))


class Usage:
    """The users of every PV, read once or kept current by informers."""

    def __init__(self) -> None:
        self._users: dict[str, set[User]] = defaultdict(set)
        self._listeners: dict[str, list[asyncio.Event]] = defaultdict(list)

    async def read_pods(self, client: Client, namespace: str = "") -> None:
        for pod in await client.list_all(PODS, Pod, namespace, _UNFINISHED_PODS):
            self._replace(pod.metadata.name, None, _pod_user(pod))

    async def read_attachments(self, client: Client) -> None:
        for attachment in await client.list_all(ATTACHMENTS, Attachment):
            self._replace(attachment.metadata.name, None, _attachment_user(attachment))

    def informers(self, client: Client) -> list[Informer[Pod, User] | Informer[Attachment, User]]:
        """While these run, this object is current."""
        pods = Informer(client, PODS, Pod, _pod_user, query=_UNFINISHED_PODS)
        attachments = Informer(client, ATTACHMENTS, Attachment, _attachment_user)
        pods.listeners.append(self._replace)
        attachments.listeners.append(self._replace)
        return [pods, attachments]

    def users_of(self, volume: Volume) -> frozenset[User]:
        return frozenset(user for target in _targets_of(volume) for user in self._users.get(target, ()))

    def notify(self, volume: Volume, changed: asyncio.Event) -> None:
        """Sets the event whenever the PV's users change."""
        for target in _targets_of(volume):
            self._listeners[target].append(changed)

    def _replace(self, _key: str, old: User | None, new: User | None) -> None:
        if old:
            for target in old.targets:
                self._users[target].discard(old)
        if new:
            for target in new.targets:
                self._users[target].add(new)
        for user in filter(None, (old, new)):
            for target in user.targets:
                for changed in self._listeners.get(target, ()):
                    changed.set()


class LiveUsage:
    """Asks the API server itself, for the check just before a PV is changed."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._attachments: SharedListing[Usage] = SharedListing(lambda _: self._read_attachments())
        self._pods: dict[str, SharedListing[Usage]] = {}

    async def users_of(self, volume: Volume) -> frozenset[User]:
        """Pods are read first: a pod that ends in between leaves its attachment to be found."""
        users: frozenset[User] = frozenset()
        if claim := volume.spec.claim_ref:
            if claim.namespace not in self._pods:
                self._pods[claim.namespace] = SharedListing(lambda _: self._read_pods(claim.namespace))
            users = (await self._pods[claim.namespace].fresh()).users_of(volume)
        return users | (await self._attachments.fresh()).users_of(volume)

    async def _read_pods(self, namespace: str) -> Usage:
        usage = Usage()
        await usage.read_pods(self._client, namespace)
        return usage

    async def _read_attachments(self) -> Usage:
        usage = Usage()
        await usage.read_attachments(self._client)
        return usage
