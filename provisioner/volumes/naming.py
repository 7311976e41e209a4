"""The name of a claim's volume and of its PV."""

import re

from msgspec import Struct

from provisioner.errors import UsageError
from provisioner.kube.api.names import is_dns_subdomain
from provisioner.kube.api.types import Reference

# CSI allows 128 bytes, but many back ends and every label value stop at 63.
MAX_TEMPLATED = 63
LEAST_TEMPLATED_UID = 16
_TOKEN = re.compile(r"\$\{(pvc\.name|pvc\.namespace)\}")
_SAMPLE = Reference(namespace="a", name="a", uid="00000000-0000-0000-0000-000000000000")


class Naming(Struct, frozen=True):
    """A name always ends in digits of the claim's UID, which its owner cannot choose."""

    prefix: str = "pvc"
    uid_length: int = -1
    template: str = ""

    def __post_init__(self) -> None:
        if self.uid_length == 0:
            raise UsageError("--volume-name-uuid-length=0 would give all volumes one name. Give -1, or 1 to 32.")
        if self.template and 0 < self.uid_length < LEAST_TEMPLATED_UID:
            raise UsageError(
                f"With --volume-name-template, --volume-name-uuid-length must be at least {LEAST_TEMPLATED_UID}, "
                "or a claim could be named so as to reach another's disk."
            )
        if self.template and not re.fullmatch(r"[a-z0-9][-a-z0-9]*", _TOKEN.sub("a", self.template)):
            raise UsageError(
                f"--volume-name-template={self.template!r} may hold only lower-case letters, digits, dashes (not at "
                "the start), ${pvc.namespace} and ${pvc.name}. Part of the claim's UID is added to it."
            )
        if not is_dns_subdomain(self.name(_SAMPLE)):
            raise UsageError(
                f"--volume-name-prefix={self.prefix!r} makes no valid PV name. "
                "Use lower-case letters, digits and dashes, starting with a letter or digit."
            )

    def name(self, claim: Reference) -> str:
        if not self.template:
            uid = claim.uid if self.uid_length < 0 else claim.uid.replace("-", "")[: self.uid_length]
            return f"{self.prefix}-{uid}"
        digits = claim.uid.replace("-", "")[: max(self.uid_length, LEAST_TEMPLATED_UID)]
        stem = _TOKEN.sub(lambda token: claim.name if token[1] == "pvc.name" else claim.namespace, self.template)
        return f"{stem.replace('.', '-')[: MAX_TEMPLATED - len(digits) - 1].rstrip('-')}-{digits}"
