"""The object whose deletion takes the capacity objects with it."""

import logging
import re

from msgspec import to_builtins
from msgspec.structs import replace
from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type, wait_exponential

from provisioner.errors import Refusal
from provisioner.kube.api.resources import PODS, Resource
from provisioner.kube.api.types import Meta, Object, Owner
from provisioner.kube.client import Client, Json
from provisioner.kube.errors import ApiError

log = logging.getLogger(__name__)
_LONGEST_DELAY_SECONDS = 30


async def wait_for_owner(
    client: Client, namespace: str, pod: str, level: int, first_delay: float, longest_delay: float
) -> Json | None:
    """An owner reference to what stands `level` steps above the pod, or None for a negative level."""
    if level < 0:
        return None
    retrying = AsyncRetrying(
        retry=retry_if_exception_type((ApiError, Refusal)),
        wait=wait_exponential(multiplier=first_delay, max=min(longest_delay, _LONGEST_DELAY_SECONDS)),
        before_sleep=_report,
    )
    owner: Json = await retrying(_find_owner, client, namespace, pod, level)
    log.info("Capacity objects belong to %s %s", owner["kind"], owner["name"])
    return owner


def _report(state: RetryCallState) -> None:
    log.warning("No capacity is published until its owner is found. %s", state.outcome and state.outcome.exception())


async def _find_owner(client: Client, namespace: str, pod: str, level: int) -> Json:
    """The owner itself is not read, unless it is the pod, so it needs no permission."""
    current = Owner(PODS.api_version, PODS.kind, pod)
    if level == 0:
        current = replace(current, uid=(await _read(client, namespace, current, 0)).uid)
    for height in range(level):
        meta = await _read(client, namespace, current, height)
        controller = next((owner for owner in meta.owner_references if owner.controller), None)
        if controller is None:
            raise Refusal(
                f"{current.kind} {namespace}/{current.name} has no controller.",
                f"Set --capacity-ownerref-level={height}, or -1 for no owner.",
            )
        current = controller
    reference: Json = to_builtins(replace(current, controller=True, block_owner_deletion=None))
    return reference


async def _read(client: Client, namespace: str, what: Owner, height: int) -> Meta:
    found = await client.get(resource_of(what.api_version, what.kind), Object, what.name, namespace)
    if found is None:
        remedy = f"Set --capacity-ownerref-level={height}." if height else "Check POD_NAME and NAMESPACE."
        raise Refusal(f"{what.kind} {namespace}/{what.name} cannot be found.", remedy)
    return found.metadata


def resource_of(api_version: str, kind: str) -> Resource:
    """By the English plural, as every built-in workload and nearly every custom kind is named."""
    stem = re.sub(r"(?<=[^aeiou])y$", "ie", kind.lower())
    return Resource(api_version, kind, stem + ("es" if stem.endswith(("s", "x", "ch", "sh")) else "s"))
