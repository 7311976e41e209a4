"""The wait for the first list of each cache."""

import asyncio
from contextlib import suppress

from provisioner.kube.errors import Forbidden
from provisioner.sidecar.claims.advice import with_pointer
from provisioner.sidecar.context import Context

_TELL_SECONDS = 1


async def wait_for_caches(context: Context) -> None:
    """Meanwhile it tells the waiting claims which permission is missing, if that is the reason."""
    informers = context.informers
    told: dict[str, str] = {}
    while True:
        with suppress(TimeoutError):
            async with asyncio.timeout(_TELL_SECONDS):
                return await informers.synced()
        missing = [
            f"{cache.trouble.verb} {cache.trouble.resource.qualified}"
            for cache in informers.caches
            if isinstance(cache.trouble, Forbidden) and not cache.synced.is_set()
        ]
        if not missing:
            continue
        message = (
            f"The sidecar of {context.options.driver} cannot start: it has no permission to "
            f"{', or to '.join(missing)}. Grant get, list and watch in its ClusterRole."
        )
        for uid, claim in informers.pending.items():
            if told.get(uid) != message:
                told[uid] = message
                context.events.warning(claim.reference, "ProvisioningFailed", with_pointer(message, claim.reference))
