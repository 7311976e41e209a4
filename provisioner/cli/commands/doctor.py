"""`csi-provisioner doctor`: a preflight for a swap, and an audit of the cluster's storage."""

import asyncio
from functools import cache

from provisioner.cli import common
from provisioner.cli.parser import Parser
from provisioner.cli.sidecar import flags
from provisioner.cli.workloads import sidecar_named, wanted_workloads, workload_named
from provisioner.diagnose.doctor.diagnosis import diagnose, sidecars_to_check
from provisioner.diagnose.doctor.render import show_diagnosis
from provisioner.diagnose.scheduler.cluster import Cluster
from provisioner.diagnose.state.disks import list_driver_disks, list_ebs_disks
from provisioner.diagnose.state.kinds import RBAC, Wanted
from provisioner.diagnose.state.sidecars import find_sidecars, sidecar_for

_AUDITED = (
    *map(Wanted, (*common.FOR_PLACEMENT, "Lease", *RBAC)),
    Wanted("Event", query={"fieldSelector": "type=Warning"}),
)


def build_parser() -> Parser:
    parser = common.parser_for(
        "doctor",
        "[deployment/NAME]",
        "Check a driver's Deployment for a swap, and audit the cluster's storage. Changes nothing.",
    )
    parser.add_argument("object", nargs="*", metavar="deployment/NAME", help="Without it, every sidecar that is found.")
    parser.add_argument("--csi-address", metavar="SOCKET", help="Ask the driver at this socket for disks without a PV.")
    parser.add_argument(
        "--ebs-cluster-id",
        metavar="ID",
        help="Ask EC2 for disks without a PV, among those tagged kubernetes.io/cluster/ID=owned.",
    )
    parser.add_example(
        "Check one driver before its sidecar is swapped.", "deployment/ebs-csi-controller -n kube-system"
    )
    parser.add_example("Audit a dump of a cluster.", "-f dump.json")
    return parser


def main(argv: list[str]) -> int:
    args = common.parse(build_parser(), argv)
    target = workload_named(args.object)
    # Disks are listed before PVs, or a volume that is made in between would look leaked.
    driver_disks = asyncio.run(list_driver_disks(args.csi_address)) if args.csi_address else None
    ebs_disks = list_ebs_disks(args.ebs_cluster_id) if args.ebs_cluster_id else None
    state = common.read_state(args, [*wanted_workloads(target), *_AUDITED])
    installed = find_sidecars(state, flags.parse, args.sidecar)
    chosen = [sidecar_named(state, args, installed, target)] if target else sidecars_to_check(state, installed)
    given = flags.parse(args.sidecar)

    @cache
    def cluster_for(driver: str) -> Cluster:
        sidecar = sidecar_for(chosen, driver) or sidecar_for(installed, driver)
        return common.cluster_of(state, sidecar.settings if sidecar else given)

    cluster = common.cluster_of(state, given, installed)
    report = diagnose(
        cluster, chosen, parse=flags.parse, cluster_for=cluster_for, driver_disks=driver_disks, ebs_disks=ebs_disks
    )
    return common.answer(args, report, state.notes, show_diagnosis)
