"""`csi-provisioner upgrade-volumes`: node affinity for old PVs that have only zone and region labels."""

import argparse
import json
import time
from collections import Counter

import msgspec
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from provisioner.cli.cluster import config_from
from provisioner.cli.parser import Parser
from provisioner.cli.topology_flags import add_topology_flags, policy_from
from provisioner.errors import Refusal, UsageError
from provisioner.kube.api.resources import CSI_NODES, NODES, VOLUMES
from provisioner.kube.api.types import CSINode, Node, Volume
from provisioner.kube.client import Client, Json
from provisioner.kube.errors import ApiError
from provisioner.labelling import lifetime
from provisioner.labelling.indexes import Indexes
from provisioner.labelling.upgrade.zonal import Upgrade, replacement_for, replacement_manifest, upgrade_for, vendor_keys
from provisioner.topology.affinity import describe_affinity
from provisioner.topology.index import NodeIndex, node_facts
from provisioner.topology.policy import Policy

_TRIES = 5


def build_parser() -> Parser:
    parser = Parser(
        "upgrade-volumes",
        description="Gives node affinity and the standard labels to PVs that have only zone and region labels, and "
        "lists PVs whose affinity names a vendor's key. Without --apply it only shows its plan.",
        epilog="Exit status: 0, also with skipped PVs; 1 if a PV could not be written; 2 if it could not run.",
    )
    parser.add_cluster_flags()
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--apply", action="store_true", help="Carry the plan out.")
    action.add_argument(
        "--replacement", metavar="PV", help="Only print the manifest with which to re-create this vendor-key PV."
    )
    add_topology_flags(parser)
    return parser


async def _read_nodes(client: Client) -> Indexes:
    indexes = Indexes()
    for node in await client.list_all(NODES, Node):
        indexes.set_node(node.metadata.name, None, node_facts(node))
    for csi_node in await client.list_all(CSI_NODES, CSINode):
        indexes.set_csi_node(csi_node.metadata.name, None, csi_node)
    return indexes


def _describe(upgrade: Upgrade) -> str:
    labels = ", ".join(f"{key}={value}" for key, value in upgrade.labels.items())
    return f"affinity {describe_affinity(upgrade.affinity)}" + (f"; new labels {labels}" if labels else "")


def _plan(console: Console, volumes: list[Volume], indexes: Indexes, policy: Policy) -> tuple[list[Volume], str]:
    """Shows it, and returns the PVs to upgrade with a count of the others."""
    planned, skipped, listed = [], 0, 0
    for volume in volumes:
        name = volume.metadata.name
        try:
            if upgrade := upgrade_for(volume, indexes.of("")):
                console.print(f"upgrade    {name}: {_describe(upgrade)}", style="green")
                planned.append(volume)
        except Refusal as reason:
            console.print(f"skip       {name}: {reason}", style="yellow")
            skipped += 1
        if keys := vendor_keys(volume, policy):
            try:
                better = describe_affinity(replacement_for(volume, indexes, policy, time.time()).affinity)
                advice = f"Re-create it to get {better}."
            except Refusal as reason:
                advice = f"Keep it for now: {reason}"
            console.print(f"vendor key {name}: its affinity on {', '.join(keys)} cannot be edited. {advice}")
            listed += 1
    if listed:
        console.print("To re-create a PV without touching its disk, see --replacement and docs/upgrade-volumes.md.")
    others = len(volumes) - len(planned) - skipped - listed
    return planned, f"{skipped} skipped, {listed} with a vendor key, {others} with nothing to do"


async def _write(client: Client, volume: Volume | None, index: NodeIndex) -> str:
    """A PV that has changed since the plan is judged again."""
    for tries_left in reversed(range(_TRIES)):
        if volume is None or not (upgrade := upgrade_for(volume, index)):
            break
        try:
            await client.patch(VOLUMES, volume.metadata.name, upgrade.patch(volume))
            return "upgraded"
        except ApiError as error:
            if error.status not in (404, 409) or not tries_left:
                raise
        volume = await client.get(VOLUMES, Volume, volume.metadata.name)
    raise Refusal("it was deleted or changed meanwhile, and needs nothing now.")


async def _apply(console: Console, client: Client, planned: list[Volume], index: NodeIndex) -> Counter[str]:
    outcomes: Counter[str] = Counter()
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        for number, volume in enumerate(progress.track(planned, description="Upgrading"), 1):
            try:
                outcome, detail = await _write(client, volume, index), ""
            except Refusal as reason:
                outcome, detail = "skipped", f": {reason}"
            except ApiError as error:
                outcome, detail = "failed", f": {error}"
            outcomes[outcome] += 1
            if detail or not console.is_terminal:
                console.print(f"[{number}/{len(planned)}] {outcome} {volume.metadata.name}{detail}")
    return outcomes


async def _replacement(client: Client, name: str, indexes: Indexes, policy: Policy) -> Json:
    whole = await client.get(VOLUMES, Json, name)
    if whole is None:
        raise UsageError(f"There is no PV {name!r}. Run without --replacement to list those with a vendor key.")
    volume = msgspec.convert(whole, Volume)
    try:
        if not vendor_keys(volume, policy):
            raise Refusal("its affinity names no vendor key.")
        return replacement_manifest(whole, replacement_for(volume, indexes, policy, time.time()), indexes.of(""))
    except Refusal as reason:
        raise UsageError(f"PV {name} has no replacement: {reason}") from None


async def _run(options: argparse.Namespace) -> int:
    policy = policy_from(vars(options))
    console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
    async with Client(config_from(options), fence=None) as client:
        indexes = await _read_nodes(client)
        if options.replacement is not None:
            print(json.dumps(await _replacement(client, options.replacement, indexes, policy), indent=2))
            return 0
        planned, rest = _plan(console, await client.list_all(VOLUMES, Volume), indexes, policy)
        if not options.apply:
            hint = " Nothing was changed: add --apply." if planned else ""
            console.print(f"{len(planned)} to upgrade, {rest}.{hint}", style="bold")
            return 0
        outcomes = await _apply(console, client, planned, indexes.of(""))
    failed = f" {outcomes['failed']} failed: run this again." if outcomes["failed"] else ""
    overtaken = f" {outcomes['skipped']} changed meanwhile, and were left alone." if outcomes["skipped"] else ""
    console.print(f"{outcomes['upgraded']} upgraded, {rest}.{overtaken}{failed}", style="bold")
    return 1 if failed else 0


def main(argv: list[str]) -> int:
    return lifetime.run(_run(build_parser().parse(argv)), stopped=143)
