"""The command line of the benchmark."""

import argparse
import os
import shlex
import shutil
import sys
from collections.abc import Callable
from dataclasses import fields, replace
from pathlib import Path

import uvloop

from hack.bench import BenchError, chart, tables
from hack.bench.progress import say
from hack.bench.results import OURS, PEER, Results, load
from hack.bench.runner import TROUBLES, first_cause, run_command_trials, run_trials
from hack.bench.scenarios import QUICK, SCENARIOS, Scale, command_trials_for, trials_for
from provisioner.devcluster.processes import python_command
from provisioner.errors import UsageError


def _at_least(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least {least}")
        return int(text)

    return parse


def _scenario(text: str) -> tuple[str, int | None]:
    name, colon, rounds = text.partition(":")
    if name not in SCENARIOS:
        raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(SCENARIOS)}")
    return name, _at_least(1)(rounds) if colon else None


def _command(text: str) -> list[str]:
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a command: {error}") from None
    if not words or not (program := shutil.which(os.path.expanduser(words[0]))):
        raise argparse.ArgumentTypeError(f"{text!r} does not start with a program that can be run")
    return [os.path.abspath(program), *words[1:]]  # It runs in another folder.


def _output(text: str) -> Path:
    file = Path(text)
    if file.is_dir() or not file.parent.is_dir() or not os.access(file.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"{text!r} is not a file in a folder that exists and can be written to")
    return file


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m hack.bench",
        description="Measures the sidecar and the subcommands. Tables go to standard output, as Markdown.",
        epilog="scenarios:\n" + "\n".join(f"  {name:<12}{about}" for name, about in SCENARIOS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("scenarios", nargs="*", type=_scenario, metavar="SCENARIO[:N]", help="default all; N replaces --repeat")
    add("--repeat", type=_at_least(1), metavar="N", help="runs of each measurement (default 3; 1 with --quick)")
    add("--peer", type=_command, metavar="COMMAND", help="another sidecar, measured in turn with ours")
    add("--peer-name", metavar="NAME", help="what the tables and the chart call it")
    add("--ours", type=_command, metavar="COMMAND", help="run this in place of the checkout's sidecar")
    add("--json", type=_output, metavar="FILE", help="save every sample here, after each measurement")
    add("--chart", type=_output, metavar="FILE", help="draw small and large as an SVG")
    add("--load", type=Path, nargs="+", metavar="FILE", help="measure nothing: use what --json saved")
    add = parser.add_argument_group("sizes").add_argument
    add("--quick", action="store_true", help="tiny sizes, to see that everything works")
    add("--nodes", type=_at_least(10), metavar="N", help=f"in the large cluster (default {Scale.nodes})")
    add("--claims", type=_at_least(10), metavar="N", help=f"in a burst (default {Scale.claims})")
    add("--updates", type=_at_least(1), metavar="N", help=f"of Node status, a second (default {Scale.updates})")
    add("--window", type=_at_least(1), metavar="SECONDS", help=f"of each steady load (default {Scale.window})")
    add("--soak", type=_at_least(1), metavar="SECONDS", help=f"of the soak (default {Scale.soak})")
    return parser


def _measure(options: argparse.Namespace, results: Results) -> int:
    given = {field.name: value for field in fields(Scale) if (value := getattr(options, field.name))}
    scale = replace(QUICK if options.quick else Scale(), **given)
    repeat = options.repeat or (1 if options.quick else 3)
    named = dict(options.scenarios) or dict.fromkeys(SCENARIOS)
    rounds = {name: count or (1 if name == "soak" else repeat) for name, count in named.items()}
    if options.chart and not rounds.keys() & {"small", "large", "growth"}:
        raise BenchError("--chart draws the scenarios small and large. Name one of them.")
    if sys.platform != "linux":
        raise BenchError("The benchmark reads peak memory from /proc, so it needs Linux.")
    commands = {OURS: options.ours or python_command("provisioner.cli.main:main")}
    commands |= {PEER: options.peer} if options.peer else {}

    def save() -> None:
        if options.json:
            results.save(options.json)

    status = 0
    try:
        uvloop.run(run_trials(trials_for(rounds, scale), commands, results, save))
        run_command_trials(command_trials_for(rounds, scale), commands[OURS], results, save)
    except* KeyboardInterrupt:
        say("Interrupted. Every process is stopped.")
        status = 130
    except* (*TROUBLES, UsageError) as errors:
        say(f"Cannot go on. {first_cause(errors)}")
        status = 1
    return status or int(any(section.failures for section in results.sections.values()))


def main(argv: list[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_intermixed_args(argv)
    if options.load and (options.scenarios or options.peer or options.ours):
        parser.error("--load measures nothing, so it goes with no scenario, --peer or --ours")
    try:
        results = load(options.load or ())
        results.peer_name = options.peer_name or results.peer_name
        status = 0 if options.load else _measure(options, results)
        if options.load and options.json:
            results.save(options.json)
        if any(section.samples or section.failures for section in results.sections.values()):
            print(tables.markdown(results))
        if options.chart and status != 130:
            options.chart.write_text(chart.svg(results), "utf-8")
    except (BenchError, OSError) as error:
        print(f"bench: {error}", file=sys.stderr)
        return 2
    return status


if __name__ == "__main__":
    sys.exit(main())
