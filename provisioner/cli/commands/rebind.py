"""`csi-provisioner rebind`: gives a claim the disk of a PV that no claim has."""

import argparse

from provisioner.cli import repairing, swapping
from provisioner.cli.cluster import config_from
from provisioner.cli.parser import Parser
from provisioner.errors import UsageError
from provisioner.kube.client import Client
from provisioner.repair.rebind.request import Rebind

_USAGE = "Give pvc/NAME pv/NAME, once for each claim."


def build_parser() -> Parser:
    parser = Parser(
        "rebind",
        usage="%(prog)s (pvc/NAME pv/NAME)... [FLAGS]",
        description="Gives a claim the disk of a Released or Available PV. A claim that does not exist is created. One "
        "that is Bound keeps its name, its pods are evicted once, and its present disk is kept. Without --apply it "
        "only shows its plan.",
        epilog=swapping.EXIT_STATUS,
    )
    parser.add_argument("objects", nargs="*", metavar="OBJECT", help="Each claim, and the PV that it is to get.")
    parser.add_argument("-n", "--namespace", metavar="NAME", help="The namespace, if not the context's or `default`.")
    parser.add_cluster_flags()
    swapping.add_flags(parser)
    parser.add_example("Show what giving a claim its former disk would do.", "pvc/data-db-0 pv/pvc-0b1c -n shop")
    parser.add_example("Finish a rebind that was interrupted.", "pvc/data-db-0 -n shop --apply")
    return parser


def _pairs(words: list[str]) -> dict[str, str]:
    named = repairing.objects_named(words, _USAGE)
    if named.stateful_sets or not named.claims or len(named.volumes) not in (0, len(named.claims)):
        raise UsageError(f"Say which claim is to get which PV. {_USAGE}")
    if any(len(set(names)) < len(names) for names in named):
        raise UsageError(f"A claim or a PV is named twice. {_USAGE}")
    return dict(zip(named.claims, named.volumes or [""] * len(named.claims), strict=True))


async def _run(options: argparse.Namespace, pairs: dict[str, str]) -> int:
    config = config_from(options)
    async with Client(config, fence=None) as client:
        request = Rebind(repairing.namespace_of(options, config), pairs)
        return await swapping.run(config, client, request, options)


def main(argv: list[str]) -> int:
    options = build_parser().parse(argv)
    return repairing.run(_run(options, _pairs(options.objects)))
