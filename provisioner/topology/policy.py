"""What the operator asked of topology, and which of a driver's keys stand for which labels."""

from collections.abc import Mapping

from msgspec import Struct, field

from provisioner.errors import UsageError
from provisioner.kube.api.types import Expression
from provisioner.topology.presets import PRESETS, preset_guard


class KeyRule(Struct, frozen=True):
    """One of the driver's keys, and the node label that may stand for it."""

    key: str
    label: str
    values: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    guard: tuple[Expression, ...] = ()  # What goes with the label into each term. Only a preset has one.

    @property
    def explicit(self) -> bool:
        """Whether it comes from --topology-key-map, and not from a preset."""
        return not self.guard

    def label_values(self, value: str) -> tuple[str, ...]:
        return self.values.get(value, (value,))

    def driver_values(self, label_value: str) -> list[str]:
        """Under a value map, an unlisted label value says nothing of the driver's."""
        if not self.values:
            return [label_value]
        return [value for value, mapped in self.values.items() if label_value in mapped]


class Policy(Struct, frozen=True, eq=False):
    strict: bool = False
    immediate: bool = True
    translate: bool = True
    key_map: Mapping[str, str] = field(default_factory=dict)
    value_map: Mapping[str, Mapping[str, tuple[str, ...]]] = field(default_factory=dict)
    node_grace: float = 300  # For how many seconds a new node may still get the driver.
    node_selector: tuple[Expression, ...] = ()  # The nodes that can use the driver's volumes.
    per_node: bool = False  # The sidecar runs on each node, and watches no Nodes.

    @property
    def writes_labels(self) -> bool:
        """Whether PVs may get Kubernetes' labels. A per-node sidecar sees one node, and that proves nothing."""
        return self.translate and not self.per_node

    def rules(self, driver: str) -> dict[str, KeyRule]:
        """By the driver's key. Mapping a key to itself switches its preset off."""
        if not self.writes_labels:
            return {}
        rules = {}
        for key, label in sorted({**PRESETS.get(driver, {}), **self.key_map}.items()):
            if key != label:
                guard = () if key in self.key_map else (preset_guard(driver, key),)
                rules[key] = KeyRule(key, label, self.value_map.get(key, {}), guard)
        return rules


def check_policy(policy: Policy, driver: str) -> None:
    """What can be checked only once the driver's name, and so its preset, is known."""
    if policy.translate and (unmapped := sorted(policy.value_map.keys() - policy.rules(driver).keys())):
        raise UsageError(
            f"--topology-value-map names the key {unmapped[0]}, which is mapped to no label for the driver {driver}. "
            f"Add --topology-key-map={unmapped[0]}=LABEL."
        )
