"""`csi-provisioner move`: gives claims a copy of their disk in another zone, or of another class."""

import argparse

from provisioner.cli import repairing, swapping
from provisioner.cli.cluster import config_from
from provisioner.cli.parser import Flag, Parser
from provisioner.cli.values import integer
from provisioner.errors import UsageError
from provisioner.kube.client import Client
from provisioner.repair.move.planning import Wish
from provisioner.repair.move.request import Move
from provisioner.repair.selection import ClaimSelection, select_claims

_USAGE = "Give pvc/NAME, sts/NAME, or --from-zone ZONE with -n or -A."
_MAX_UNAVAILABLE = Flag("max-unavailable", integer(1), "1", "How many pods may be down at a time.")


def _name(text: str) -> str:
    """An empty value is most likely a shell variable that is not set, and must not mean `any`."""
    if not text.strip():
        raise argparse.ArgumentTypeError("the value is empty")
    return text.strip()


def build_parser() -> Parser:
    parser = Parser(
        "move",
        usage="%(prog)s (pvc/NAME | sts/NAME | --from-zone ZONE) [FLAGS]",
        description="Moves claims to another zone or class through a snapshot. They keep their names, their pods are "
        "evicted once, and the old disks are kept. Without --apply it only shows its plan.",
        epilog=swapping.EXIT_STATUS,
    )
    add = parser.add_argument
    add("objects", nargs="*", metavar="OBJECT", help="Claims or StatefulSets. A pod's claims move together.")
    repairing.add_scope_flags(parser, "The namespace, if not the context's or `default`.")
    add("--from-zone", type=_name, metavar="ZONE", help="Move the claims whose volumes are in this zone.")
    add("--to-zone", type=_name, metavar="ZONE", help="Default: a zone in which the pod can run.")
    add("--class", dest="class_name", type=_name, metavar="NAME", help="The new disks' class. Default: the PV's.")
    add("--snapshot-class", type=_name, metavar="NAME", help="Default: the driver's default or only one.")
    parser.add_flags([_MAX_UNAVAILABLE])
    swapping.add_flags(parser)
    parser.add_example("Show what moving one claim would do.", "pvc/data-db-0 -n shop --to-zone=us-east-1b")
    parser.add_example("Empty a zone, two pods at a time.", "-A --from-zone=us-east-1a --max-unavailable=2 --apply")
    return parser


async def _run(options: argparse.Namespace, named: repairing.Named) -> int:
    config = config_from(options)
    async with Client(config, fence=None) as client:
        if options.all_namespaces and not any(named):
            claims = ClaimSelection()
        else:
            namespace = repairing.namespace_of(options, config)
            claims = await select_claims(client, namespace, named.claims, named.stateful_sets)
        texts = (options.from_zone, options.to_zone, options.class_name, options.snapshot_class)
        from_zone, to_zone, class_name, snapshot_class = (text or "" for text in texts)
        wish = Wish(claims, from_zone, to_zone, class_name, snapshot_class, options.max_unavailable)
        return await swapping.run(config, client, Move(wish), options)


def main(argv: list[str]) -> int:
    options = build_parser().parse(argv)
    named = repairing.objects_named(options.objects, _USAGE)
    if named.volumes or not (any(named) or options.from_zone):
        raise UsageError(f"Say which claims to move. {_USAGE}")
    if options.from_zone and options.from_zone == options.to_zone:
        raise UsageError("--from-zone and --to-zone are the same. To change only the class, leave out --to-zone.")
    return repairing.run(_run(options, named))
