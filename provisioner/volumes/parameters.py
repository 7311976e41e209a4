"""A class's parameters: which are the driver's, and what ours say of file systems and secrets."""

import re
from collections.abc import Mapping
from difflib import get_close_matches
from typing import NamedTuple

from provisioner.errors import Refusal
from provisioner.kube.api.names import is_dns_label, is_dns_subdomain
from provisioner.kube.api.types import Meta, StorageClass
from provisioner.volumes.volume_request import SecretRef

PREFIX = "csi.storage.k8s.io/"
PROVISIONER = "provisioner"
_FS_TYPE = f"{PREFIX}fstype"
# Each use of a secret, with the stem of its old spelling if it has one.
_USES = {
    PROVISIONER: "csiProvisioner",
    "controller-publish": "csiControllerPublish",
    "node-stage": "csiNodeStage",
    "node-publish": "csiNodePublish",
    "controller-expand": "",
    "controller-modify": "",
    "node-expand": "",
}
_KNOWN = frozenset(
    [_FS_TYPE]
    + [f"{PREFIX}{use}secret-{part}" for use in ("", *(f"{use}-" for use in _USES)) for part in ("name", "namespace")]
)
_TOKEN = re.compile(r"\$(?:\{([^}]*)\}|(\w+))")


class SecretTemplate(NamedTuple):
    namespace: str
    name: str


class Parameters(NamedTuple):
    for_driver: dict[str, str]
    fs_type: str
    secrets: dict[str, SecretTemplate]


def for_driver(parameters: Mapping[str, str]) -> dict[str, str]:
    return {key: value for key, value in parameters.items() if not key.startswith(PREFIX)}


def read_parameters(storage_class: StorageClass) -> Parameters:
    given = storage_class.parameters
    name = storage_class.metadata.name
    if not given:
        return Parameters({}, "", {})
    for key in given:
        if key.startswith(PREFIX) and key not in _KNOWN:
            close = get_close_matches(key[:100], _KNOWN, 1, 0.85)
            remedy = f"Did you mean {close[0]}?" if close else "Create the class again without it."
            raise Refusal(f"Class {name} has the unknown parameter {key}, under the reserved prefix.", remedy)
    fs_keys = sorted(key for key in given if key == _FS_TYPE or key.lower() == "fstype")
    if len(fs_keys) > 1:
        raise Refusal(f"Class {name} names a file system in both {' and '.join(fs_keys)}.", f"Keep only {_FS_TYPE}.")
    secrets = {use: template for use in _USES if (template := secret_template(storage_class, use))}
    return Parameters(for_driver(given), given[fs_keys[0]] if fs_keys else "", secrets)


def secret_template(storage_class: StorageClass, use: str) -> SecretTemplate | None:
    return _template(storage_class, f"{PREFIX}{use}-", _USES[use]) or _template(storage_class, PREFIX, "")


def _template(storage_class: StorageClass, stem: str, old_stem: str) -> SecretTemplate | None:
    given = storage_class.parameters
    name = storage_class.metadata.name
    parts = []
    for part in ("namespace", "name"):
        spellings = [f"{stem}secret-{part}", *([f"{old_stem}Secret{part.title()}"] if old_stem else [])]
        found = [key for key in spellings if key in given]
        if len(found) > 1:
            raise Refusal(f"Class {name} has both {found[0]} and its old spelling {found[1]}.", "Keep the first.")
        parts += [given[key] for key in found]
    if parts and (len(parts) < 2 or not all(parts)):
        raise Refusal(
            f"Class {name} must give both {stem}secret-name and {stem}secret-namespace, and neither empty.",
            "Create the class again with both, or with neither.",
        )
    return SecretTemplate(*parts) if parts else None


def resolve_secret(template: SecretTemplate, use: str, volume_name: str, claim: Meta) -> SecretRef:
    """A claim's owner chooses its name and annotations, so those may pick a Secret's name but never its namespace."""
    safe = {"pv.name": volume_name, "pvc.namespace": claim.namespace}
    chosen = {f"pvc.annotations['{key}']": value for key, value in claim.annotations.items()}
    namespace = _expand(template.namespace, safe, f"{use} secret's namespace")
    name = _expand(template.name, {**safe, **chosen, "pvc.name": claim.name}, f"{use} secret's name")
    for part, text, valid in (("namespace", namespace, is_dns_label), ("name", name, is_dns_subdomain)):
        if not valid(text):
            raise Refusal(
                f"The class's template {getattr(template, part)!r} for the {use} secret gives {text[:100]!r}, "
                f"which is not a valid {part}.",
                "Correct the class, or what the claim puts into it.",
            )
    return SecretRef(namespace, name)


def _expand(template: str, values: Mapping[str, str], what: str) -> str:
    def value(token: re.Match[str]) -> str:
        name = token[1] or token[2] or ""
        if name in values:
            return values[name]
        if name.startswith("pvc.annotations['") and "pvc.name" in values:
            raise Refusal(f"The class takes the {what} from {token[0]}.", "Add that annotation to the claim.")
        known = ", ".join(f"${{{known}}}" for known in sorted(values) if "[" not in known)
        raise Refusal(f"The class uses {token[0]} in the {what}, where it may use {known}.", "Correct the class.")

    return _TOKEN.sub(value, template)
