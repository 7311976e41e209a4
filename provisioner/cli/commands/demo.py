"""`csi-provisioner demo`: the sidecar at work on a real control plane, on this machine."""

import io
import signal
import sys

from provisioner.cli.parser import Parser
from provisioner.demo.stage import DRIVERS
from provisioner.demo.story import run_demo


def build_parser() -> Parser:
    parser = Parser(
        "demo",
        description="Shows the sidecar at work on a real control plane, which it starts on this machine and removes "
        "afterwards. It never touches a cluster or cloud account of yours.",
        epilog="The first run fetches etcd and the Kubernetes servers from conda-forge, unless KUBE_BIN names a "
        "folder that holds them. The exit status is 0 if every step held, 1 if one failed, 2 if the demo could not "
        "begin, and 130 if it was interrupted.",
    )
    parser.add_argument("--driver", choices=DRIVERS, default="mock", help="ebs runs on moto (default: mock)")
    parser.add_argument("--keep", action="store_true", help="stay up afterwards, with a stuck pod to mend")
    parser.add_example("Watch claims get their volumes from the mock driver.", "")
    parser.add_example("Use the EBS driver, and keep the cluster to try commands on.", "--driver=ebs --keep")
    return parser


def main(argv: list[str]) -> int:
    args = build_parser().parse(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # Not every terminal's encoding has the pictures' characters.
    for ending in (signal.SIGINT, signal.SIGTERM):  # A shell starts background jobs with SIGINT ignored.
        signal.signal(ending, signal.default_int_handler)
    try:
        return run_demo(DRIVERS[args.driver], args.keep)
    except KeyboardInterrupt:
        print("\nInterrupted. Everything is stopped and removed.", file=sys.stderr)
        return 130
