"""Each function measures one sidecar once. A figure's name ends with its unit."""

import asyncio
import signal
import time
from collections.abc import Sequence
from statistics import median

import msgspec

from hack.bench import BenchError, population
from hack.bench.cluster import CLAIMS, NODES, VOLUMES
from hack.bench.cpu_limit import cpu_limit
from hack.bench.load import PROTOBUF, at_full_speed, at_pace
from hack.bench.process import Process
from hack.bench.progress import say
from hack.bench.results import BURST, CPU, LONE, PEAK, START, Figures
from hack.bench.run import NO_RATE_LIMIT, Run
from provisioner.devcluster import objects
from provisioner.devcluster.plane import AuditedRequest

_LONE_CLAIMS = 25
_LAGGING_SECONDS = 2  # The journal's removals and the events may come this long after a PV.
_GOOD_CLAIMS_A_SECOND = 2
_SOAK_CLAIMS_A_SECOND = 50
_REPORTING_NODES = 500
_PROBE_PAUSE = 0.005
_ETCD = "Written to etcd per claim, kB"


def traffic(requests: Sequence[AuditedRequest], claims: int) -> Figures:
    """From the API server's audit log. Without leader election, every write of a Lease is the journal's."""
    writes = [each.resource for each in requests if each.verb in ("create", "update", "patch") and each.status < 300]
    return {
        "API requests per claim": len(requests) / claims,
        "Journal writes per claim": writes.count("leases") / claims,
        "Events written per claim": writes.count("events") / claims,
    }


def sustained_rate(moments: Sequence[float]) -> float:
    """The rate in the later half of the time, since a rate limiter lets its burst through at first."""
    later = [moment for moment in moments if 2 * moment >= moments[0] + moments[-1]]
    if len(later) < 2 or later[-1] == later[0]:
        raise BenchError(f"{len(moments)} PVs are too few to give a rate. Raise --window.")
    return (len(later) - 1) / (later[-1] - later[0])


def relisted(requests: Sequence[AuditedRequest], resource: str) -> bool:
    """Whether a list was read to its end, which the watch that follows it shows."""
    verbs = [each.verb for each in requests if each.resource == resource and each.status == 200]
    return "list" in verbs and verbs[-1] == "watch"


async def costs(run: Run, claims: int, flags: Sequence[str] = (), lone_claims: int = _LONE_CLAIMS) -> Figures:
    """A start, lone claims, then a burst. The burst's CPU and requests count until the sidecar is at rest again."""
    start = await run.warm_up(*NO_RATE_LIMIT, *flags)
    latencies = []
    for _ in range(lone_claims):
        latencies.append(await run.latency())
        await asyncio.sleep(0.08)
    await run.rest(_LAGGING_SECONDS)
    run.plane.forget_requests()
    cpu, began = run.sidecar.cpu(), time.monotonic()
    ended = await run.last_volume_of(await run.claims(claims))
    await run.rest(_LAGGING_SECONDS)
    return {
        PEAK: run.sidecar.peak_memory(),
        CPU: (run.sidecar.cpu() - cpu) * 1000 / claims,
        BURST: claims / (ended - began),
        LONE: median(latencies),
        START: start,
        **traffic(run.plane.requests(), claims),
    }


async def backlog(run: Run, seconds: float, flags: Sequence[str] = ()) -> Figures:
    """Claims wait when the sidecar starts, and its rate limit sets the pace."""
    await run.claims(round(150 + 70 * seconds))  # More than the default burst and rate let through.
    run.start_sidecar(*flags)
    await run.first_volume()
    await asyncio.sleep(seconds)
    return {"Sustained rate, claims/s": sustained_rate([arrival.moment for arrival in run.arrivals.values()])}


async def waiting(run: Run, claims: int) -> Figures:
    """Claims wait when the sidecar starts. What a start without them costs is taken off."""
    await run.warm_up(*NO_RATE_LIMIT)
    await run.rest(_LAGGING_SECONDS)
    idle_cpu, idle_memory = run.sidecar.cpu(), run.sidecar.peak_memory()
    run.stop_sidecar()
    names = await run.claims(claims)
    run.plane.forget_requests()
    run.start_sidecar(*NO_RATE_LIMIT)
    await run.last_volume_of(names)
    await run.rest(_LAGGING_SECONDS)
    return {
        PEAK: run.sidecar.peak_memory(),
        "Peak above an idle sidecar's, MiB": run.sidecar.peak_memory() - idle_memory,
        CPU: (run.sidecar.cpu() - idle_cpu) * 1000 / claims,
        **traffic(run.plane.requests(), claims),
    }


async def failing(run: Run, claims: int, seconds: float) -> Figures:
    """At default flags, good claims follow right behind claims that the driver refuses each time."""
    await run.warm_up()
    latencies: list[float] = []

    async def good(_: int) -> None:
        latencies.append(await run.latency())

    bad = await run.claims(claims, failing=True)
    await at_pace(good, _GOOD_CLAIMS_A_SECOND, seconds, lanes=round(_GOOD_CLAIMS_A_SECOND * seconds))
    refusals = run.driver.log.count("RESOURCE_EXHAUSTED")
    if not refusals or run.arrivals.keys() & bad:
        raise BenchError(f"The claims that should fail did not:\n{run.driver.log_tail(8)}")
    return {
        "Good claim to PV, median, ms": median(latencies),
        "Good claim to PV, slowest, ms": max(latencies),
        "Calls that the driver refused": refusals,
        PEAK: run.sidecar.peak_memory(),
    }


async def etcd_when_calm(run: Run, claims: int) -> Figures:
    """The claims are stored before the count starts, so that only the sidecar's writes are in it."""
    names = await run.claims(claims)
    before = await run.cluster.bytes_written()
    run.start_sidecar(*NO_RATE_LIMIT)
    await run.last_volume_of(names)
    await run.rest(_LAGGING_SECONDS)
    return {_ETCD: (await run.cluster.bytes_written() - before) / claims / 1000}


async def etcd_in_an_outage(run: Run, claims: int, seconds: float) -> Figures:
    """Claims arrive during the first half of the time, and the driver leaves the outcome of every call unknown."""
    run.start_sidecar()
    await run.rest()
    before = await run.cluster.bytes_written()
    arrived = await at_pace(lambda _: run.claim(), claims / (seconds / 2), seconds / 2)
    await asyncio.sleep(seconds / 2)
    written = await run.cluster.bytes_written() - before
    failures = run.driver.log.count("UNAVAILABLE")
    if not failures or run.arrivals:
        raise BenchError(f"The calls that should fail did not:\n{run.driver.log_tail(8)}")
    return {
        "Written to etcd per claim, with the claim itself, kB": written / arrived / 1000,
        "Calls that failed": failures,
    }


async def slow_driver(run: Run, claims: int) -> Figures:
    """At default flags but for the rate limit, so --worker-threads and the driver set the pace."""
    await run.warm_up(*NO_RATE_LIMIT)
    lone = await run.latency()
    began = time.monotonic()
    ended = await run.last_volume_of(await run.claims(claims))
    return {BURST: claims / (ended - began), LONE: lone}


async def deletion(run: Run, volumes: int) -> Figures:
    """Released PVs wait when the sidecar starts. The time runs from when it has deleted the first."""
    claims = [f"gone-{number}" for number in range(volumes)]

    async def release(claim: str) -> None:
        volume = population.released_volume(claim)
        await run.api.send("POST", VOLUMES, volume)
        await run.api.merge(f"{VOLUMES}/{volume['metadata']['name']}/status", {"status": {"phase": "Released"}})

    await at_full_speed(release, claims)
    run.plane.forget_requests()
    run.start_sidecar(*NO_RATE_LIMIT)
    await run.volume_gone("")
    cpu, began = run.sidecar.cpu(), time.monotonic()
    for claim in claims:
        await run.volume_gone(claim)
    elapsed = time.monotonic() - began
    await run.rest(_LAGGING_SECONDS)
    return {
        "Deletions, volumes/s": volumes / elapsed,
        "API requests per volume, with those of the start": len(run.plane.requests()) / volumes,
        "CPU per volume, ms": (run.sidecar.cpu() - cpu) * 1000 / volumes,
        PEAK: run.sidecar.peak_memory(),
    }


async def throttled_start(run: Run, millicores: int) -> Figures:
    claim = await run.claim()
    with cpu_limit(millicores) as wrapper:
        began = time.monotonic()
        run.start_sidecar(wrapper=wrapper)
        try:
            return {START: (await run.volume_of(claim)).moment - began}
        finally:
            run.stop_sidecar()


async def heartbeats(run: Run, rate: int, seconds: float) -> Figures:
    """Status updates that change no label. On few cores the API server may not reach the rate."""
    paths = [f"{NODES}/{population.node_name(n)}" for n in range(min(run.cluster.size.nodes, _REPORTING_NODES))]
    rested: asyncio.Queue[tuple[str, bytes]] = asyncio.Queue()
    mark = population.BEAT.encode()

    async def prepare(path: str) -> None:
        # Tracking managedFields is most of what an update costs the server, and it tracks none once they are
        # cleared. An annotation takes over their bytes, so that the sidecar has as much to read.
        if fields := (await run.api.read(path, dict))["metadata"].get("managedFields"):
            ballast = {"example.com/ballast": "x" * len(msgspec.json.encode(fields))}
            await run.api.merge(path, {"metadata": {"managedFields": [{}], "annotations": ballast}})
        rested.put_nowait((path, await run.api.send("GET", path)))

    async def report(_: int) -> None:
        # The cheapest update for both sides: the server's own protobuf, with a counter raised in place.
        path, node = await rested.get()
        head, tail = node.split(mark, 1)
        changed = b"%b%b%08d%b" % (head, mark, int(tail[:8]) + 1, tail[8:])
        rested.put_nowait((path, await run.api.send("PUT", f"{path}/status", changed, PROTOBUF)))

    await at_full_speed(prepare, paths)
    await run.warm_up()
    cpu, memory, began = run.sidecar.cpu(), run.sidecar.memory(), time.monotonic()
    updates = await at_pace(report, rate, seconds)
    elapsed = max(time.monotonic() - began, seconds)
    await run.rest()
    used = run.sidecar.cpu() - cpu
    return {
        "Rate reached, updates/s": updates / elapsed,
        "CPU, % of a core": used * 100 / elapsed,
        "CPU per update, ms": used * 1000 / updates,
        "Memory gained, MiB": run.sidecar.memory() - memory,
    }


async def soak(run: Run, seconds: float) -> Figures:
    """Each claim gets its PV, is bound and deleted, and loses its PV. The benchmark plays the PV controller."""
    await run.warm_up(*NO_RATE_LIMIT)
    memory: Figures = {}

    async def life(_: int) -> None:
        claim = await run.claim()
        volume = (await run.volume_of(claim)).volume
        await run.api.merge(f"{VOLUMES}/{volume}/status", {"status": {"phase": "Bound"}})
        await run.api.merge(f"{CLAIMS}/{claim}", {"spec": {"volumeName": volume}})
        await run.api.send("DELETE", f"{CLAIMS}/{claim}")
        await run.api.merge(f"{VOLUMES}/{volume}/status", {"status": {"phase": "Released"}})
        await run.volume_gone(claim)

    async def sample() -> None:
        for tenth in range(1, 11):
            await asyncio.sleep(seconds / 10)
            memory[f"Memory after {seconds * tenth / 10:g} s, MiB"] = now = run.sidecar.memory()
            run.plane.forget_requests()
            say(f"  {tenth * 10}%: {len(run.arrivals):,} volumes made, {now:.1f} MiB")

    cpu = run.sidecar.cpu()
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(sample())
        lives = await at_pace(life, _SOAK_CLAIMS_A_SECOND, seconds, lanes=_SOAK_CLAIMS_A_SECOND)
    readings = list(memory.values())
    return {
        "Volumes made and deleted": lives,
        "CPU per volume made and deleted, ms": (run.sidecar.cpu() - cpu) * 1000 / lives,
        **memory,
        "Memory gained in the second half, MiB": readings[9] - readings[4],
    }


async def relist(run: Run) -> Figures:
    """A restarted API server has no history, so every watch gets 410 and every kind is listed again.

    The sidecar is frozen during the restart, which would otherwise take the CPU from it and from the probe.
    """
    await run.warm_up()
    run.stop_following()
    run.sidecar.child.signal(signal.SIGSTOP)
    # Any write puts the versions that the sidecar knows before the start of the new server's history.
    run.plane.api.create(objects.named("ConfigMap", f"restart-{time.time_ns()}"))
    await Process(run.plane.apiserver.restart()).comes_to_rest(share=0.25)
    run.plane.forget_requests()
    cpu = run.sidecar.cpu()
    run.sidecar.child.signal(signal.SIGCONT)
    answers: list[float] = []

    async def probe() -> None:
        while True:
            answers.append(await _health_check(run.port))
            await asyncio.sleep(_PROBE_PAUSE)

    kinds = ("nodes", "csinodes", "persistentvolumeclaims", "persistentvolumes", "volumeattachments")
    began = time.monotonic()
    async with asyncio.TaskGroup() as tasks:
        prober = tasks.create_task(probe())
        while missing := [kind for seen in [run.plane.requests()] for kind in kinds if not relisted(seen, kind)]:
            if time.monotonic() - began > 90:
                raise BenchError(f"The sidecar did not list {', '.join(missing)} again after the server's restart.")
            await asyncio.sleep(0.25)
        elapsed = time.monotonic() - began
        prober.cancel()
    pages = sum(each.verb == "list" and each.resource == "nodes" for each in run.plane.requests())
    return {
        "Slowest answer of /healthz, ms": max(answers),
        "Median answer of /healthz, ms": median(answers),
        "Pages of nodes listed again": pages,
        "Time until all is watched again, s": elapsed,
        "CPU with the probes, s": run.sidecar.cpu() - cpu,
        PEAK: run.sidecar.peak_memory(),
    }


async def _health_check(port: int) -> float:
    began = time.perf_counter()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write(b"GET /healthz HTTP/1.0\r\n\r\n")
        status = await reader.readline()
    finally:
        writer.close()
    if b" 200 " not in status:
        raise BenchError(f"/healthz answered {status!r}")
    return (time.perf_counter() - began) * 1000
