"""`csi-provisioner compare`: how this sidecar's PVs would differ from those that exist."""

from provisioner.cli import common
from provisioner.cli.parser import Parser
from provisioner.cli.sidecar import flags
from provisioner.cli.workloads import sidecar_named, wanted_workloads, workload_named
from provisioner.diagnose.compare.comparison import compare, driver_of_sidecar, only_sidecar
from provisioner.diagnose.compare.render import show_comparison
from provisioner.diagnose.state.kinds import Wanted
from provisioner.diagnose.state.sidecars import find_sidecars

_READ = (
    *("Node", "CSINode", "CSIDriver", "StorageClass", "PersistentVolume", "PersistentVolumeClaim", "Lease"),
    *("VolumeAttachment", "VolumeAttributesClass", "VolumeSnapshot", "VolumeSnapshotContent", "ReferenceGrant"),
)


def build_parser() -> Parser:
    parser = common.parser_for(
        "compare",
        "[deployment/NAME] [--driver NAME]",
        "Compare a driver's PVs with those that this sidecar would have written, and list what it would do if it "
        "started now. Changes nothing.",
    )
    parser.add_argument("object", nargs="*", metavar="deployment/NAME", help="The workload whose flags to use.")
    parser.add_argument("--driver", metavar="NAME", help="The CSI driver. Without a workload, give its flags too.")
    parser.add_example(
        "Compare a driver's PVs, with the flags that its sidecar has today.",
        "deployment/ebs-csi-controller -n kube-system",
    )
    parser.add_example("See what another flag would change.", "--driver ebs.csi.aws.com --default-fstype=xfs")
    return parser


def main(argv: list[str]) -> int:
    args = common.parse(build_parser(), argv)
    target = workload_named(args.object)
    uses_workload = target is not None or not args.driver
    workloads = wanted_workloads(target) if uses_workload else []
    state = common.read_state(args, [*workloads, *map(Wanted, _READ)])
    sidecar = None
    driver = args.driver
    if uses_workload:
        installed = find_sidecars(state, flags.parse, args.sidecar)
        sidecar = sidecar_named(state, args, installed, target) if target else only_sidecar(installed)
        driver = driver or driver_of_sidecar(state, sidecar)
    words = sidecar.flags if sidecar else args.sidecar
    settings = flags.parse(words)
    report = compare(common.cluster_of(state, settings), driver, sidecar, words, settings)
    return common.answer(args, report, state.notes, show_comparison)
