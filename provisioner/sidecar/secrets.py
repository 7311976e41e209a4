"""Secrets are read for each call, and kept nowhere."""

from provisioner.errors import Refusal
from provisioner.kube.api.resources import SECRETS
from provisioner.kube.api.types import Slim
from provisioner.kube.client import Client
from provisioner.kube.errors import ApiError
from provisioner.volumes.volume_request import SecretRef


class _Secret(Slim, frozen=True):
    data: dict[str, bytes | None] | None = None


async def read_secret(client: Client, reference: SecretRef | None) -> dict[str, str]:
    """Raises Refusal if only a person can help, and ApiError if waiting may."""
    if reference is None:
        return {}
    try:
        secret = await client.get(SECRETS, _Secret, reference.name, reference.namespace)
    except ApiError as error:
        if error.transient:
            raise
        raise Refusal(f"The Secret {reference} cannot be read. {error}.", "Let the sidecar get that Secret.") from None
    if secret is None:
        raise Refusal(f"The Secret {reference}, which the driver's calls need, does not exist.", "Create it.")
    values = {}
    for key, value in (secret.data or {}).items():
        try:
            values[key] = (value or b"").decode()
        except UnicodeDecodeError:
            cause = f"The key {key} of Secret {reference} is not UTF-8, which CSI demands."
            raise Refusal(cause, "Encode it.") from None
    return values
