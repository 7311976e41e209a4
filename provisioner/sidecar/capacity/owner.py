"""The object whose deletion takes the capacity objects with it."""

import asyncio
import logging
import re

from provisioner.errors import Refusal
from provisioner.kube.api.resources import PODS, Resource
from provisioner.kube.client import Client, Json
from provisioner.kube.errors import ApiError
from provisioner.kube.ratelimit import backoff

log = logging.getLogger(__name__)


async def wait_for_owner(
    client: Client, namespace: str, pod: str, level: int, first_delay: float, longest_delay: float
) -> Json | None:
    """An owner reference to what stands `level` steps above the pod, or None for a negative level."""
    delays = backoff(first_delay, min(longest_delay, 30))
    while level >= 0:
        try:
            owner = await _climb(client, namespace, pod, level)
        except (ApiError, Refusal) as error:
            log.warning("No capacity is published until its owner is found. %s", error)
            await asyncio.sleep(next(delays))
        else:
            log.info("Capacity objects belong to %s %s", owner["kind"], owner["name"])
            return owner
    return None


async def _climb(client: Client, namespace: str, pod: str, level: int) -> Json:
    """The owner itself is not read, so it needs no permission."""
    step: Json = {"apiVersion": PODS.api_version, "kind": PODS.kind, "name": pod}
    for height in range(max(level, 1)):
        what = f"{step['kind']} {namespace}/{step['name']}"
        found = await client.get(resource_of(step["apiVersion"], step["kind"]), Json, step["name"], namespace)
        if found is None:
            way_out = f"Set --capacity-ownerref-level={height}." if height else "Check POD_NAME and NAMESPACE."
            raise Refusal(f"{what} cannot be found. {way_out}")
        above = [owner for owner in found["metadata"].get("ownerReferences", ()) if owner.get("controller")]
        if level and not above:
            raise Refusal(f"{what} has no controller. Set --capacity-ownerref-level={height}, or -1 for no owner.")
        step = above[0] if level else step | {"uid": found["metadata"]["uid"]}
    return {name: step[name] for name in ("apiVersion", "kind", "name", "uid")} | {"controller": True}


def resource_of(api_version: str, kind: str) -> Resource:
    """By the English plural, as every built-in workload and nearly every custom kind is named."""
    stem = re.sub(r"(?<=[^aeiou])y$", "ie", kind.lower())
    return Resource(api_version, kind, stem + ("es" if stem.endswith(("s", "x", "ch", "sh")) else "s"))
