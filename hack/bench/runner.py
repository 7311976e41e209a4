"""Takes the sidecars through the trials in turn. One that fails is recorded, and the others go on."""

import os
import platform
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby, islice

import aiohttp
import psutil

from hack.bench import BenchError
from hack.bench.cluster import Cluster, new_cluster
from hack.bench.process import Process
from hack.bench.progress import say
from hack.bench.results import OURS, Results, Section, rounded
from hack.bench.run import new_run
from hack.bench.scenarios import CommandTrial, Trial
from provisioner.devcluster.processes import StartError

Commands = Mapping[str, Sequence[str]]
TROUBLES = (BenchError, StartError, OSError, aiohttp.ClientError, psutil.Error)


def first_cause(error: BaseException) -> str:
    return first_cause(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else str(error) or repr(error)


def turns(trial: Trial, commands: Commands) -> list[str]:
    """Who goes first changes each round, so that a drift of the machine favours neither."""
    sides = [who for who in commands if who == OURS or trial.with_peer]
    return [who for number in range(trial.rounds) for who in (sides[::-1] if number % 2 else sides)]


async def run_trials(trials: Sequence[Trial], commands: Commands, results: Results, save: Callable[[], None]) -> None:
    # The small cluster's trials leave tens of thousands of objects, and a new server is quicker than sweeping them.
    for _, sharing in groupby(trials, key=lambda trial: trial.size.volumes > 0):
        async with new_cluster() as cluster:
            version = cluster.plane.api.request("GET", "/version")["gitVersion"]
            machine = f"{_machine()}, shared with etcd and the API server of Kubernetes {version}"
            for trial in sharing:
                if cluster.size != trial.size:
                    await cluster.grow(trial.size)
                    await Process(cluster.plane.apiserver).comes_to_rest(share=0.25)
                say(f"{trial.title} (step {trials.index(trial) + 1} of {len(trials)})")
                section = results.sections[trial.key] = Section(trial.title, machine, trial.grown_from)
                for who in turns(trial, commands):
                    await _measure(cluster, trial, commands[who], who, results.name_of(who), section)
                    save()


async def _measure(cluster: Cluster, trial: Trial, command: Sequence[str], who: str, name: str, into: Section) -> None:
    began = time.monotonic()
    try:
        async with new_run(cluster, command, trial.driver, trial.driver_flags) as run:
            figures = await trial.measure(run)
        into.add(who, figures)
        first_figures = "; ".join(f"{figure}: {rounded(value)}" for figure, value in list(figures.items())[:3])
        say(f"  {name}, in {time.monotonic() - began:.0f} s. {first_figures}")
    except* TROUBLES as errors:
        _record_failure(into, name, errors)


def run_command_trials(
    trials: Sequence[CommandTrial], program: Sequence[str], results: Results, save: Callable[[], None]
) -> None:
    for trial in trials:
        say(trial.title)
        section = results.sections[trial.key] = Section(trial.title, _machine())
        try:
            for figures in islice(trial.measure(program), trial.rounds):
                section.add(OURS, figures)
                save()
        except TROUBLES as error:
            _record_failure(section, results.name_of(OURS), error)


def _record_failure(section: Section, name: str, error: BaseException) -> None:
    cause = first_cause(error)
    section.failures.append(f"{name}: {cause.splitlines()[0].rstrip(':')}")
    say(f"  {name} failed. {cause}")


def _machine() -> str:
    cores, memory = len(os.sched_getaffinity(0)), psutil.virtual_memory().total / 2**30
    return f"{cores} cores ({platform.machine()}) and {memory:.0f} GiB, with Python {platform.python_version()}"
