"""Which measurements each scenario needs, on which cluster, and in what order."""

from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from hack.bench import commands, dumps, live, worst_day
from hack.bench import measurements as measure
from hack.bench.cluster import Size
from hack.bench.population import LOCAL_DRIVER
from hack.bench.results import Figures
from hack.bench.run import Run
from provisioner.devcluster.objects import DRIVER

SCENARIOS = {
    "small": "30 nodes: memory, CPU, a burst, lone claims, the start, and backlogs under a rate limit",
    "large": "the same costs among --nodes nodes and twice as many bound volumes",
    "growth": "the costs at a tenth of --nodes and at all; --claims waiting claims and ten times as many",
    "segments": "a driver with one segment per node, with and without --strict-topology",
    "failing": "good claims behind --claims claims that keep failing",
    "etcd": "bytes written to etcd for a claim, when all is calm and in an outage of the driver's back end",
    "slow": "a driver that takes 2 s for a call",
    "throttled": "the start under a CPU limit of 100m; it needs root and cgroup v1",
    "heartbeats": "--updates Node status updates a second",
    "relist": "the longest hold of the event loop while everything is listed again",
    "deletion": "five times --claims Released volumes, among --nodes nodes",
    "errors": "memory while 25 times --claims claims each fail with five different long errors",
    "outage": "memory in an outage with ten times --claims claims, at its end, and after a restart",
    "wide": "memory while a slow driver is sent requests that each name all of --nodes nodes",
    "soak": "--soak seconds of creates and deletes; once, unless named as soak:N",
    "explain": "explain, plan and volumes on a dump of --nodes nodes with ten pods each, and on one of a tenth",
    "dumps": "the same commands on that dump in other forms: compact, with many other kinds, lean, and piped",
    "live": "the same commands against an API server with a fifth of --nodes nodes, and ten pods on each",
    "compare": "compare on a dump of --nodes nodes and twice as many PVs",
    "upgrade": "upgrade-volumes --vendor-keys on twice as many Bound PVs as --claims",
    "move": "move of a tenth as many claims as --claims, each with a pod, ten at a time",
}


@dataclass(frozen=True)
class Scale:
    nodes: int = 5000
    claims: int = 1000
    updates: int = 500
    window: int = 10
    soak: int = 600


QUICK = Scale(nodes=100, claims=60, updates=100, window=2, soak=10)


@dataclass(frozen=True)
class Trial:
    """`grown_from` is the key of the trial that measures the same at a smaller size."""

    key: str
    title: str
    scenarios: tuple[str, ...]
    size: Size
    measure: Callable[[Run], Awaitable[Figures]]
    with_peer: bool = True
    driver: str = DRIVER
    driver_flags: tuple[str, ...] = ()
    grown_from: str = ""
    rounds: int = 0


@dataclass(frozen=True)
class CommandTrial:
    """A trial of subcommands, which sets up what it needs. `measure` is given the program, and yields each run."""

    key: str
    title: str
    scenario: str
    measure: Callable[[Sequence[str]], Iterator[Figures]]
    rounds: int = 0


def _catalogue(scale: Scale) -> list[Trial]:
    """In an order in which the cluster only grows."""
    claims, window = scale.claims, scale.window
    small, tenth, large = Size(30), Size(scale.nodes // 10, scale.nodes // 10 * 2), Size(scale.nodes, scale.nodes * 2)
    costs = partial(measure.costs, claims=claims)
    backlog = partial(measure.backlog, seconds=max(2, window / 2))
    limited = partial(backlog, flags=["--kube-api-qps=20", "--kube-api-burst=20"])
    failing = partial(measure.failing, claims=claims, seconds=window)
    soak = partial(measure.soak, seconds=scale.soak)
    few, many = (partial(measure.waiting, claims=number) for number in (claims, claims * 10))
    strict = partial(costs, flags=["--strict-topology"])
    # Every request then names every node twice, so fewer claims take as long.
    loose = partial(measure.costs, claims=claims // 10, lone_claims=5)
    heartbeats = partial(measure.heartbeats, rate=scale.updates, seconds=window)
    calm = partial(measure.etcd_when_calm, claims=claims // 2)
    outage = partial(measure.etcd_in_an_outage, claims=claims // 4, seconds=window * 2)
    back_end_down = ("--fault=CreateVolume:UNAVAILABLE",)
    slow = partial(measure.slow_driver, claims=claims // 2)
    deletion = partial(measure.deletion, volumes=claims * 5)
    throttled = partial(measure.throttled_start, millicores=100)
    burst, local = f"burst of {claims:,}", f"A segment for each of {large.nodes:,} nodes"
    return [
        Trial("small", f"{small}; {burst}", ("small",), small, costs),
        Trial("backlog", "Backlog at default flags", ("small",), small, backlog),
        Trial("backlog-20", "Backlog at 20 QPS", ("small",), small, limited),
        Trial("failing", f"Beside {claims:,} failing claims, at default flags", ("failing",), small, failing),
        Trial("calm", f"etcd, with {claims // 2:,} claims that succeed", ("etcd",), small, calm),
        Trial(
            "etcd-outage",
            f"etcd, with {claims // 4:,} claims in an outage of {window * 2} s",
            ("etcd",),
            small,
            outage,
            driver_flags=back_end_down,
        ),
        Trial(
            "slow",
            f"A driver that takes 2 s; burst of {claims // 2:,}",
            ("slow",),
            small,
            slow,
            driver_flags=("--latency=2s",),
        ),
        Trial("throttled", "A CPU limit of 100m", ("throttled",), small, throttled),
        Trial("soak", f"{scale.soak} s of creates and deletes", ("soak",), small, soak, with_peer=False),
        Trial("few", f"{claims:,} waiting claims", ("growth",), small, few, with_peer=False),
        Trial("many", f"{claims * 10:,} waiting claims", ("growth",), small, many, with_peer=False, grown_from="few"),
        Trial("tenth", f"{tenth}; {burst}", ("growth",), tenth, costs),
        Trial("large", f"{large}; {burst}", ("large", "growth"), large, costs, grown_from="tenth"),
        Trial("strict", f"{local}, --strict-topology; {burst}", ("segments",), large, strict, driver=LOCAL_DRIVER),
        Trial("loose", f"{local}; burst of {claims // 10:,}", ("segments",), large, loose, driver=LOCAL_DRIVER),
        Trial("heartbeats", f"{scale.updates:,} status updates a second; {large}", ("heartbeats",), large, heartbeats),
        Trial("deletion", f"Deleting {claims * 5:,} volumes; {large}", ("deletion",), large, deletion),
        Trial(
            "wide",
            f"{local}, at default flags; {claims // 4:,} claims for a driver that takes 2 s",
            ("wide",),
            large,
            partial(worst_day.wide_requests, claims=claims // 4),
            driver=LOCAL_DRIVER,
            driver_flags=("--latency=2s",),
        ),
        Trial(
            "outage",
            f"An outage with {claims * 10:,} claims, at default flags; {large}",
            ("outage",),
            large,
            partial(worst_day.outage, claims=claims * 10, seconds=window),
            with_peer=False,
            driver_flags=back_end_down,
        ),
        Trial(
            "errors",
            f"{claims * 25:,} claims with five long errors each, at default flags; {large}",
            ("errors",),
            large,
            partial(worst_day.long_errors, claims=claims * 25),
            with_peer=False,
            driver_flags=worst_day.failing_with("PERMISSION_DENIED"),
        ),
        Trial("relist", f"Relist of {large}", ("relist",), large, measure.relist, with_peer=False),
    ]


def trials_for(rounds: Mapping[str, int], scale: Scale) -> list[Trial]:
    """`rounds` is by scenario. A trial that two scenarios share is made once, as often as either asks."""
    counted = (
        replace(trial, rounds=max(rounds.get(name, 0) for name in trial.scenarios)) for trial in _catalogue(scale)
    )
    return [trial for trial in counted if trial.rounds]


def command_trials_for(rounds: Mapping[str, int], scale: Scale) -> list[CommandTrial]:
    nodes, converted = scale.nodes, scale.claims * 2
    moved = max(scale.claims // 10, 1)
    dump, other_form = f"A dump of {nodes:,} nodes", partial(commands.other_form, nodes=nodes)
    piped, served = partial(other_form, piped=True), max(nodes // 5, 10)
    compare = partial(commands.compare, nodes=nodes, volumes=nodes * 2)
    upgrade = partial(commands.upgrade_volumes, volumes=converted)
    catalogue = [
        CommandTrial("explain", dump, "explain", partial(commands.explain_and_plan, nodes=nodes)),
        *(CommandTrial(form, f"{dump}, {form}", "dumps", partial(other_form, form=form)) for form in dumps.AS_FILES),
        *(
            CommandTrial(f"piped, {form}", f"{dump}, {form}, from a pipe", "dumps", partial(piped, form=form))
            for form in dumps.PIPED
        ),
        CommandTrial(
            "live", f"A live cluster of {served:,} nodes", "live", partial(live.read_only_commands, nodes=served)
        ),
        CommandTrial("compare", f"A dump of {Size(nodes, nodes * 2)}", "compare", compare),
        CommandTrial("upgrade", f"Converting {converted:,} Bound PVs", "upgrade", upgrade),
        CommandTrial("move", f"Moving {moved:,} claims", "move", partial(commands.move, claims=moved, at_once=10)),
    ]
    return [replace(trial, rounds=rounds[trial.scenario]) for trial in catalogue if trial.scenario in rounds]
