"""Looks into whole objects. Our models have checked only the fields that they read, so any other may hold anything."""

from collections.abc import Iterator
from typing import Any

from provisioner.diagnose.reports import Json


def at(tree: Any, path: str) -> Any:
    """The value at a path such as `spec.volumeMode`, or None."""
    for step in path.split("."):
        tree = tree.get(step) if isinstance(tree, dict) else None
    return tree


def mappings_at(tree: Any, path: str) -> list[Json]:
    found = at(tree, path)
    return [item for item in found if isinstance(item, dict)] if isinstance(found, list) else []


def pod_spec_path(kind: str) -> str:
    """Where an object of this kind has the spec of its pods, or ""."""
    if kind in ("StatefulSet", "Deployment", "DaemonSet", "Job"):
        return "spec.template.spec"
    if kind == "CronJob":
        return "spec.jobTemplate.spec.template.spec"
    return "spec" if kind == "Pod" else ""


def containers_of(pod_spec: Any) -> Iterator[Json]:
    yield from mappings_at(pod_spec, "initContainers")
    yield from mappings_at(pod_spec, "containers")
