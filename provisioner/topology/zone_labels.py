"""A PV's zone and region labels, read as the scheduler's VolumeZone plugin reads them."""

from collections.abc import Iterable, Iterator, Mapping

from provisioner.topology.index import NodeIndex
from provisioner.topology.segments import BETA_REGION, BETA_ZONE, REGION, STANDARD, ZONE

PLACE_LABELS = (ZONE, REGION, BETA_ZONE, BETA_REGION)
BETA = {standard: beta for beta, standard in STANDARD.items()}
ZONE_JOINT = "__"  # Joins the zones of a regional volume in one label value.


def values_of(label: str | None) -> frozenset[str]:
    """Empty for a label that the scheduler ignores: one that is missing or empty, or has an empty part."""
    parts = (label or "").split(ZONE_JOINT)
    return frozenset(parts if all(parts) else ())


def enforced_labels(volume: Mapping[str, str]) -> dict[str, frozenset[str]]:
    """Those of a PV's labels that the scheduler enforces, each with the values that it allows."""
    return {key: values for key in PLACE_LABELS if (values := values_of(volume.get(key)))}


def labels_admit(volume: Mapping[str, str], node: Mapping[str, str]) -> bool:
    """A node with none of the four labels passes. A PV's beta label falls back on the node's standard one."""
    if not any(key in node for key in PLACE_LABELS):
        return True
    return all(
        node.get(key, node.get(STANDARD.get(key, key))) in values for key, values in enforced_labels(volume).items()
    )


def groups_by_place(index: NodeIndex, keys: Iterable[str] = ()) -> Iterator[tuple[dict[str, str], set[str]]]:
    """Each combination that nodes have of these labels and the four, with the names of those nodes."""
    for group in index.label_groups([*keys, *PLACE_LABELS]):
        yield group.labels, group.names
