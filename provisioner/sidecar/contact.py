"""The first contact with the API server."""

import asyncio
import logging

from tenacity import AsyncRetrying, retry_if_not_result, wait_exponential

from provisioner.errors import UsageError
from provisioner.kube.client import Client
from provisioner.kube.errors import ApiError, Untrusted

log = logging.getLogger(__name__)
# The CA file may be in the middle of a rotation.
UNTRUSTED_SECONDS = 10


class FirstContact:
    """`trouble` says why the API server has not been reached, and is empty from the moment that it has."""

    def __init__(self, client: Client, untrusted_seconds: float = UNTRUSTED_SECONDS) -> None:
        self.trouble = "The API server has not answered yet"
        self._client = client
        self._untrusted_seconds = untrusted_seconds
        self._untrusted_since: float | None = None

    async def make(self) -> None:
        """Waits for an API server that is away. Raises UsageError for one that we cannot trust: that will not pass."""
        await AsyncRetrying(retry=retry_if_not_result(bool), wait=wait_exponential(0.25, max=2))(self._try)
        self.trouble = ""

    async def _try(self) -> bool:
        try:
            await self._client.ping()
        except ApiError as error:
            if not error.transient:  # It has answered, and has accepted our credentials.
                return True
            trouble = f"The API server has not been reached: {error.detail}"
            if trouble != self.trouble:
                log.warning("%s", trouble)
            self.trouble = trouble
            self._give_up_if_untrusted(error)
            return False
        return True

    def _give_up_if_untrusted(self, error: ApiError) -> None:
        now = asyncio.get_running_loop().time()
        if not isinstance(error, Untrusted):
            self._untrusted_since = None
        elif self._untrusted_since is None:
            self._untrusted_since = now
        elif now - self._untrusted_since >= self._untrusted_seconds:
            raise UsageError(
                f"There is {error.detail.rstrip('.')}. Check the service account's ca.crt, or the kubeconfig's "
                "certificate-authority and server. If a proxy intercepts TLS, add the server to NO_PROXY."
            )
