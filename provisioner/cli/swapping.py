"""What `move` and `rebind` share on the command line."""

import argparse
from contextlib import closing

from provisioner.cli.output import print_document
from provisioner.cli.parser import Flag, Parser
from provisioner.cli.sidecar import flags
from provisioner.cli.values import positive_duration
from provisioner.kube.client import Client
from provisioner.kube.config import Config
from provisioner.repair.swap.command import Command, Request
from provisioner.repair.swap.outcomes import Report
from provisioner.repair.swap.render import ProgressDisplay, print_report
from provisioner.repair.swap.runner import Limits

EXIT_STATUS = "Exit status: 0 if all is done or can be, 1 for a refusal or a failure, 2 if the command could not run."
_TIMEOUT = Flag("timeout", positive_duration, "1h", "Undo the work on a pod's claims if it takes longer.")


def add_flags(parser: Parser) -> None:
    parser.add_argument("--apply", action="store_true", help="Carry the plan out, or finish an interrupted run.")
    parser.add_flags([_TIMEOUT])
    parser.add_argument("-o", "--output", choices=("text", "json", "yaml"), default="text", help="The report's form.")


async def run(config: Config, client: Client, request: Request, options: argparse.Namespace) -> int:
    command = Command(config, client, request, flags.parse([]))
    if not options.apply:
        await command.plan()
    else:
        try:
            with closing(ProgressDisplay()) as progress:
                await command.apply(Limits(options.timeout, getattr(options, "max_unavailable", None)), progress)
        except BaseException:
            if command.has_begun:  # What a run has done is reported even if it is interrupted.
                _print(command.report(applied=True), options)
            raise
    report = command.report(applied=options.apply)
    _print(report, options)
    return 0 if report.ok else 1


def _print(report: Report, options: argparse.Namespace) -> None:
    if options.output == "text":
        print_report(report)
    else:
        print_document(report, options.output)
