"""Which labels to change on which nodes. No I/O."""

from collections.abc import Callable, Mapping
from sys import intern
from typing import NamedTuple

from provisioner.kube.api.types import NodeWithSpec

HOST, RACK = "physical-host", "rack"
Keys = Mapping[str, str]  # The label for each of the two fields.
# By field. One that the source does not know is missing; None says that its label is out of date and must go.
Placement = dict[str, str | None]


class Machine(NamedTuple):
    labels: Mapping[str, str]
    uid: str = ""
    provider_id: str = ""


# It may block, and raises UsageError when it cannot tell.
MachineSource = Callable[[Mapping[str, Machine]], Mapping[str, Placement]]


def machine(node: NodeWithSpec) -> Machine:
    labels = {intern(key): intern(value) for key, value in node.metadata.labels.items()}
    return Machine(labels, node.metadata.uid, node.spec.provider_id)


class Relabel(NamedTuple):
    node: str
    before: Machine
    labels: dict[str, str | None]  # Only those that change; None removes.

    @property
    def after(self) -> Machine:
        merged = {**self.before.labels, **self.labels}
        return self.before._replace(labels={key: value for key, value in merged.items() if value is not None})

    @property
    def is_move(self) -> bool:
        return any(key in self.before.labels for key in self.labels)

    def __str__(self) -> str:
        return ", ".join(
            f"{key}: {self.before.labels[key]} -> {value or '(none)'}"
            if key in self.before.labels
            else f"{key}={value}"
            for key, value in self.labels.items()
        )


def relabels(nodes: Mapping[str, Machine], placements: Mapping[str, Placement], keys: Keys) -> list[Relabel]:
    planned = []
    for name in sorted(nodes.keys() & placements.keys()):
        wanted = {keys[field]: value for field, value in sorted(placements[name].items())}
        if changed := {key: value for key, value in wanted.items() if nodes[name].labels.get(key) != value}:
            planned.append(Relabel(name, nodes[name], changed))
    return planned
