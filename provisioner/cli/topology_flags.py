"""The flags that shape topology: the same on the sidecar and on every subcommand."""

from collections.abc import Mapping
from typing import Any

from provisioner.cli.parser import Flag, Parser
from provisioner.cli.values import boolean, duration, label_selector, one_of
from provisioner.errors import UsageError
from provisioner.kube.api.names import is_label_key, is_label_value
from provisioner.topology.policy import Policy


def _key_map(text: str) -> list[tuple[str, str]]:
    parts = [part.partition("=") for part in text.split(",") if part]
    pairs = [(key.strip(), label.strip()) for key, _, label in parts]
    if not all(is_label_key(key) and is_label_key(label) for key, label in pairs):
        raise ValueError("CSI_KEY=LABEL, both valid label keys, with commas between several")
    return pairs


def _value_map(text: str) -> tuple[str, str, list[str]]:
    key, _, mapping = text.partition(":")
    value, _, labels = mapping.partition("=")
    values = labels.split("|")
    if not is_label_key(key) or not all(one and is_label_value(one) for one in (value, *values)):
        raise ValueError("CSI_KEY:CSI_VALUE=V1|V2, with label values that are not empty; repeat the flag for several")
    return key, value, values


TOPOLOGY_FLAGS = (
    Flag("strict-topology", boolean, "false", "Ask the driver for the selected node's segment only."),
    Flag(
        "immediate-topology",
        boolean,
        "true",
        "For an Immediate claim whose class has no allowedTopologies, ask for the segments of all nodes.",
    ),
    Flag(
        "topology-translation",
        one_of("auto", "off"),
        "auto",
        "With off, requests and PVs are exactly those of the Go sidecar, unless a node selector is given.",
    ),
    Flag(
        "topology-key-map",
        _key_map,
        "",
        "CSI_KEY=LABEL names the node label that PVs get in place of one of the driver's keys, with no guard.",
        repeatable=True,
    ),
    Flag(
        "topology-value-map",
        _value_map,
        "",
        "CSI_KEY:CSI_VALUE=V1|V2 names the label's values for one value of a key.",
        repeatable=True,
    ),
    Flag(
        "topology-node-selector",
        label_selector,
        "",
        "A label selector for the nodes that can use the driver's volumes. It is added to each new PV's node affinity.",
    ),
    Flag(
        "topology-node-grace",
        duration,
        "5m",
        "How long a new node may lack the driver before its claims are rescheduled and it stops EBS translation.",
    ),
)


def add_topology_flags(parser: Parser) -> None:
    """For subcommands: `policy_from(vars(parser.parse(argv)))` then gives the Policy."""
    parser.add_flags(
        TOPOLOGY_FLAGS, "Give it the same --topology-* flags as the sidecar. `csi-provisioner --help` lists them."
    )


def policy_from(values: Mapping[str, Any]) -> Policy:
    key_map: dict[str, str] = {}
    for key, label in (pair for pairs in values["topology_key_map"] for pair in pairs):
        if key_map.setdefault(key, label) != label:
            raise UsageError(f"--topology-key-map maps {key} to both {key_map[key]} and {label}. Keep one.")
    value_map: dict[str, dict[str, tuple[str, ...]]] = {}
    for key, value, labels in values["topology_value_map"]:
        known = value_map.setdefault(key, {})
        known[value] = tuple(sorted({*known.get(value, ()), *labels}))
    return Policy(
        strict=values["strict_topology"],
        immediate=values["immediate_topology"],
        translate=values["topology_translation"] == "auto",
        key_map=key_map,
        value_map=value_map,
        node_grace=values["topology_node_grace"],
        node_selector=values["topology_node_selector"] or (),
        per_node=values.get("node_deployment", False),
    )
