"""The traces that a served claim leaves in the API server, after the claim and its PV have gone.

Each function returns None if it cannot tell, and raises an ApiError only if asking again may help.
"""

from collections.abc import Callable
from contextlib import aclosing

from msgspec import Raw
from tenacity import AsyncRetrying, retry_if_result, stop_after_attempt

from provisioner.kube.api.resources import EVENTS, VOLUMES
from provisioner.kube.api.types import Object, Reference, Volume
from provisioner.kube.client import Client
from provisioner.kube.errors import ApiError, Expired

# The API server sends a bookmark two seconds before a watch is to end.
_WATCH_SECONDS = 3


class HistoryLost(Exception):
    """The API server does not remember that far back, or will not tell."""


async def volume_in_history(
    client: Client, name: str, since: str, counts: Callable[[Volume], bool], tries: int = 1
) -> bool | None:
    """Whether a PV of this name, for which `counts` holds, has existed after the resourceVersion `since`.

    A watch from that version replays the changes that the API server remembers, which are at least those of the last
    75 s unless it has restarted. The replay is whole once a bookmark has reached the version of a fresh list. That
    list brings the server's cache up to date, but with an etcd before 3.4.31 or 3.5.13 only the next write of some PV
    does. Further `tries`, of a second or two each, wait for one. Raises HistoryLost.
    """
    if not since.isdecimal() or int(since) == 0:  # To a watch, version 0 means any version.
        raise HistoryLost
    retrying = AsyncRetrying(
        retry=retry_if_result(lambda found: found is None),
        stop=stop_after_attempt(tries),
        retry_error_callback=lambda _: None,
    )
    try:
        async with aclosing(client.pages(VOLUMES, Object, query={"limit": "1"})) as pages:
            _, present = await anext(pages)
        found: bool | None = await retrying(_replay, client, name, since, present, counts)
    except ApiError as error:
        if error.transient and not isinstance(error, Expired):
            raise
        raise HistoryLost from None
    return found


async def _replay(client: Client, name: str, since: str, present: str, counts: Callable[[Volume], bool]) -> bool | None:
    query = {"fieldSelector": f"metadata.name={name}", "timeoutSeconds": str(_WATCH_SECONDS)}
    async with aclosing(client.watch(VOLUMES, Volume, since, query=query)) as watch:
        async for changes in watch:
            for change in changes:
                if change.type == "BOOKMARK":
                    return False if _has_reached(change.object, since, present) else None
                if counts(change.object):
                    return True
    return None


def _has_reached(bookmark: Volume, since: str, present: str) -> bool:
    """After a restore of etcd the present can be before `since`, and the replay then shows nothing."""
    version = bookmark.metadata.resource_version
    return version.isdecimal() and present.isdecimal() and int(since) <= int(present) <= int(version)


async def succeeded_event(client: Client, claim: Reference) -> bool | None:
    """Whether any sidecar has told the claim that it has its volume."""
    selector = {"fieldSelector": f"involvedObject.uid={claim.uid},reason=ProvisioningSucceeded"}
    probe = {"metadata": {"generateName": "csi-provisioner."}, "involvedObject": claim}
    try:
        if await client.list_all(EVENTS, Object, claim.namespace, selector):
            return True
        # A deleted namespace takes its events along. The sidecar may not read namespaces, but this fails without one.
        await client.create(EVENTS, Raw, probe, claim.namespace, dry_run=True)
    except ApiError as error:
        if error.transient:
            raise
        return None
    return False
