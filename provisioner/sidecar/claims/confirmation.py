"""How far an entry that was read from a Lease may be believed. Pure.

Far more accounts may write Leases than classes. So a stored request gets a claim its PV only if the live claim and
class give the very same request. Any other serves only to clean up, with no Secret that the classes do not name.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from provisioner.errors import Refusal
from provisioner.kube.api.types import Meta, StorageClass
from provisioner.topology.requirement import Requirement
from provisioner.topology.segments import within
from provisioner.volumes.builder import as_csi
from provisioner.volumes.parameters import PREFIX, PROVISIONER, for_driver, read_parameters, resolve_secret
from provisioner.volumes.volume_request import SecretRef, VolumeRequest


class CleanUp(NamedTuple):
    request: VolumeRequest
    may_write_volume: bool  # Whether a disk that is kept may get a PV from this request.


def confirmed_request(stored: VolumeRequest, built: VolumeRequest) -> VolumeRequest | None:
    """`built` comes from the live claim and class. The claim's node may have changed, and the class been re-created."""
    built = replace(built, node=stored.node, class_uid=stored.class_uid)
    return built if replace(stored, mount_options=built.mount_options) == built else None


def lies_within(stored: Requirement | None, allowed: Requirement | None) -> bool:
    """Whether each place that an entry asks for is one that its class allows."""
    if allowed is None or stored is None:
        return allowed is None
    known = set(allowed.requisite)
    unknown = [dict(place) for place in stored.requisite if place not in known]
    return all(any(within(place, labels) for place in known) for labels in unknown)


def clean_up_of(stored: VolumeRequest, classes: Mapping[str, StorageClass], driver: str) -> CleanUp:
    """The request to repeat for a disk that no claim is to get. `classes` are the driver's, by name."""
    named = classes.get(stored.class_name)
    if named and (agreed := _as_its_class_has_it(stored, named, driver)):
        return CleanUp(agreed, may_write_volume=True)
    parameters = stored.parameters
    if named and named.metadata.uid == stored.class_uid:
        # A class's parameters cannot change, so these are the ones that were sent.
        claims_own = {key: value for key, value in stored.parameters.items() if key.startswith(PREFIX)}
        with suppress(Refusal):
            parameters = for_driver(as_csi(named, driver).parameters) | claims_own
    secret = stored.secrets.get(PROVISIONER)
    # A parameter can name the server that is sent the Secret, so the two must come from one class.
    same_parameters = (each for each in classes.values() if for_driver(each.parameters) == for_driver(parameters))
    is_named = any(_secrets_of(each, stored, driver).get(PROVISIONER) == secret for each in same_parameters)
    request = replace(
        stored,
        parameters=parameters,
        secrets={PROVISIONER: secret} if secret and is_named else {},
        reclaim_policy="Retain" if named and named.reclaim_policy != "Delete" else stored.reclaim_policy,
        mount_options=(),
    )
    # An entry without parameters and Secrets has nothing that a class would have to vouch for.
    return CleanUp(request, may_write_volume=named is None and not stored.secrets and not for_driver(stored.parameters))


def _as_its_class_has_it(stored: VolumeRequest, storage_class: StorageClass, driver: str) -> VolumeRequest | None:
    try:
        given = read_parameters(as_csi(storage_class, driver))
    except Refusal:
        return None
    secrets = _secrets_of(storage_class, stored, driver)
    agrees = (
        (stored.provisioner, stored.reclaim_policy) == (storage_class.provisioner, storage_class.reclaim_policy)
        and for_driver(stored.parameters) == given.for_driver
        and stored.secrets.keys() == given.secrets.keys()
        and secrets.items() <= stored.secrets.items()
    )
    return replace(stored, secrets=secrets, mount_options=storage_class.mount_options) if agrees else None


def _secrets_of(storage_class: StorageClass, stored: VolumeRequest, driver: str) -> dict[str, SecretRef]:
    """Without those whose names come from the claim's annotations, which went with the claim."""
    try:
        templates = read_parameters(as_csi(storage_class, driver)).secrets
    except Refusal:
        return {}
    claim = Meta(stored.claim.name, stored.claim.namespace)
    secrets = {}
    for use, template in templates.items():
        with suppress(Refusal):
            secrets[use] = resolve_secret(template, use, stored.name, claim)
    return secrets
