"""For an old PV that has only zone and region labels: the node affinity and standard labels that it needs. No I/O.

No label is removed, so whatever reads the beta ones keeps working. Two kinds of node could be lost by the change. The
scheduler lets a PV's beta label match a node's standard label, but not the reverse. And it lets a node with no zone or
region label at all take any PV that has only labels.
"""

from typing import Any, NamedTuple

from provisioner.errors import Refusal
from provisioner.kube.api.types import Volume
from provisioner.repair.upgrade.vendor_keys import required_of
from provisioner.topology.affinity import Affinity, admits, describe_affinity, to_json
from provisioner.topology.index import NodeIndex
from provisioner.topology.segments import REGION, ZONE, short_list
from provisioner.topology.zone_labels import BETA, PLACE_LABELS, groups_by_place, labels_admit, values_of


class Upgrade(NamedTuple):
    labels: dict[str, str]  # Those to add.
    affinity: Affinity

    @property
    def summary(self) -> str:
        labels = ", ".join(f"{key}={value}" for key, value in self.labels.items())
        return f"New affinity {describe_affinity(self.affinity)}" + (f", and new labels {labels}." if labels else ".")

    def patch(self, volume: Volume) -> dict[str, Any]:
        """Affinity can be set only once, so the patch holds only for the version that was judged."""
        metadata = {"resourceVersion": volume.metadata.resource_version, "labels": self.labels}
        return {"metadata": metadata, "spec": {"nodeAffinity": to_json(self.affinity)}}


def upgrade_for(volume: Volume, index: NodeIndex) -> Upgrade | None:
    """None if the PV has affinity already, or no labels to make it from. Raises Refusal if it must be skipped."""
    own = volume.metadata.labels
    if required_of(volume) or not any(key in own for key in PLACE_LABELS):
        return None
    if volume.metadata.deletion_timestamp:
        raise Refusal("The PV is being deleted.", "Nothing needs to be done.")
    _check_labels(own)
    new_labels = {}
    term = []
    for key in (REGION, ZONE):
        label = own.get(key) or own.get(BETA[key])
        if label:
            term.append((key, tuple(sorted(values_of(label)))))
            if key not in own:
                new_labels[key] = label
    upgrade = Upgrade(new_labels, (tuple(term),))
    _check_no_node_is_lost(own, upgrade, index)
    return upgrade


def _check_labels(own: dict[str, str]) -> None:
    for key in PLACE_LABELS:
        if key in own and not values_of(own[key]):
            raise Refusal(f"The label {key}={own[key]} has an empty name in it.", "Correct or remove the label.")
    for key, beta in BETA.items():
        if key in own and beta in own and values_of(own[key]) != values_of(own[beta]):
            raise Refusal(f"The labels {key}={own[key]} and {beta}={own[beta]} disagree.", "Correct the wrong one.")


def _check_no_node_is_lost(own: dict[str, str], upgrade: Upgrade, index: NodeIndex) -> None:
    def admitted_afterwards(node: dict[str, str]) -> bool:
        return labels_admit(own | upgrade.labels, node) and admits(upgrade.affinity, node)

    lost = {
        name: node
        for node, names in groups_by_place(index)
        if labels_admit(own, node) and not admitted_afterwards(node)
        for name in names
    }
    if lost:
        example = min(lost)
        [term] = upgrade.affinity
        lacks = [f"{key}={'|'.join(values)}" for key, values in term if lost[example].get(key) not in values]
        raise Refusal(
            f"The affinity would exclude nodes that the PV admits today ({short_list(sorted(lost))}): "
            f"{example} lacks {' and '.join(lacks)}.",
            "Give such nodes the standard labels, then run this again.",
        )
