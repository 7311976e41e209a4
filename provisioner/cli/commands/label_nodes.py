"""`csi-provisioner label-nodes`: labels nodes with their physical host and rack."""

import argparse
from functools import partial
from pathlib import Path

from provisioner import logs
from provisioner.cli import lifetime
from provisioner.cli.cluster import config_from
from provisioner.cli.parser import Flag, Parser
from provisioner.cli.values import positive_duration
from provisioner.errors import UsageError
from provisioner.kube import events
from provisioner.kube.api.names import is_label_key
from provisioner.kube.client import Client
from provisioner.labelling.ec2 import Ec2Placements
from provisioner.labelling.nodes.inventory import Inventory
from provisioner.labelling.nodes.labels import HOST, RACK, Keys, MachineSource
from provisioner.labelling.nodes.relabelling import Relabelling, recording
from provisioner.topology.segments import HOSTNAME
from provisioner.topology.zone_labels import PLACE_LABELS


def _label_key(text: str) -> str:
    if not is_label_key(text) or text in (*PLACE_LABELS, HOSTNAME):
        raise ValueError("a label key such as example.com/rack, other than those for zone, region and hostname")
    return text


_LABELS = (
    Flag("physical-host-label", _label_key, "topology.kubernetes.io/physical-host", "The label for the host."),
    Flag("rack-label", _label_key, "topology.kubernetes.io/rack", "The label for the rack."),
)
_INTERVAL = Flag("interval", positive_duration, "", "How often --watch asks. Default: 1s for a file, 30s for EC2.")


def build_parser() -> Parser:
    parser = Parser(
        "label-nodes",
        usage="%(prog)s (--inventory FILE | --ec2) [FLAGS]",
        description="Labels nodes with their physical host and rack, and reports the pods and PVs that a move breaks. "
        "Without --apply it only shows its plan.",
        epilog="Exit status: 0; 1 if a node could not be written; 2 if the command could not run.",
    )
    add = parser.add_argument
    parser.add_cluster_flags()
    source = parser.add_mutually_exclusive_group(required=True).add_argument
    source("--inventory", type=Path, metavar="FILE", help="CSV or YAML with the fields node, physical-host and rack.")
    source("--ec2", action="store_true", help="Ask EC2 for dedicated hosts and partitions. Needs AWS_REGION.")
    add("--apply", action="store_true", help="Carry the plan out.")
    add("--watch", action="store_true", help="Keep running, and follow moves and new nodes. Relabels with --apply.")
    add("--interval", type=_INTERVAL.read, metavar="DURATION", help=_INTERVAL.help)
    parser.add_flags(_LABELS)
    parser.add_example("Show which labels an inventory would change.", "--inventory nodes.csv")
    parser.add_example("Label nodes from what EC2 knows, and keep the labels current.", "--ec2 --apply --watch")
    return parser


async def _run(options: argparse.Namespace, source: MachineSource, keys: Keys) -> int:
    async with Client(config_from(options), fence=None) as client, recording(client) as recorder:
        relabelling = Relabelling(client, source, keys, recorder if options.apply else None, partial(print, flush=True))
        if options.watch:
            await relabelling.watch(options.interval or (30 if options.ec2 else 1))
        return 0 if await relabelling.once() else 1


def main(argv: list[str]) -> int:
    options = build_parser().parse(argv)
    keys = {HOST: options.physical_host_label, RACK: options.rack_label}
    if keys[HOST] == keys[RACK]:
        raise UsageError("--physical-host-label and --rack-label name the same label. Give each its own.")
    logs.configure()
    # The recorder logs each Warning, which the report has already printed.
    events.log.addFilter(lambda record: record.funcName != events.Recorder.warning.__name__)
    source = Ec2Placements(keys) if options.ec2 else Inventory(options.inventory, watched=options.watch)
    return lifetime.run(_run(options, source, keys), stopped=0 if options.watch else 143)
