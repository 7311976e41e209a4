"""What this sidecar needs of its container: memory, CPU, time before the first probe, and its own command."""

import math
from collections.abc import Iterator

from provisioner.diagnose.doctor.reports import Finding, Severity
from provisioner.diagnose.state.cluster_state import ClusterState
from provisioner.diagnose.state.manifests import Probe
from provisioner.diagnose.state.sidecars import InstalledSidecar
from provisioner.kube.api.quantity import parse_number, size_of

MIB = 1024 * 1024

# The measured needs. docs/performance.md has the measurements.
LEAST_MEMORY = 48 * MIB  # In a small cluster the image works under this. 40Mi is at the edge, and 32Mi too little.
MEMORY_PER_OBJECT = 1700  # For each Node and each PV.
MEMORY_FOR_BURSTS = 40 * MIB  # For 10,000 claims that wait at once.
START_CPU_SECONDS = 0.8  # From the container's start to its first PV, on a slow machine.
SLOW_START_SECONDS = 10

HEALTH_PATHS = ("/healthz", "/healthz/leader-election", "/readyz")
PROGRAMS = ("/csi-provisioner", "csi-provisioner", "/opt/csi-provisioner/bin/csi-provisioner")


def container_findings(state: ClusterState, sidecar: InstalledSidecar) -> Iterator[Finding]:
    yield from _command(sidecar)
    yield from _memory(state, sidecar)
    yield from _cpu(sidecar)
    yield from _probe_targets(sidecar)
    yield from _probe_patience(sidecar)


def _finding(sidecar: InstalledSidecar, severity: Severity, message: str, remedy: str) -> Finding:
    return Finding(check="container", severity=severity, objects=[sidecar.title], message=message, remedy=remedy)


def _command(sidecar: InstalledSidecar) -> Iterator[Finding]:
    command = sidecar.container.command
    if command and command[0] not in PROGRAMS and not sidecar.container.runs_in_shell:
        message = f"Its command is {command[0]}, which this sidecar's image does not have."
        yield _finding(sidecar, "problem", message, f"Change the command to {PROGRAMS[0]} together with the image.")


def _memory(state: ClusterState, sidecar: InstalledSidecar) -> Iterator[Finding]:
    limit = sidecar.container.resources.limits.get("memory")
    if not size_of(limit):
        return
    watched_nodes = 0 if sidecar.settings.node_deployment else len(state.nodes)
    at_rest = LEAST_MEMORY + MEMORY_PER_OBJECT * (watched_nodes + len(state.volumes))
    in_a_burst = at_rest + MEMORY_FOR_BURSTS
    remedy = f"Raise resources.limits.memory to {math.ceil(in_a_burst / (64 * MIB)) * 64}Mi together with the image."
    if size_of(limit) < at_rest:
        message = f"Its memory limit is {limit}. This sidecar needs about {at_rest // MIB}Mi, and would be OOMKilled."
        yield _finding(sidecar, "problem", message, remedy)
    elif size_of(limit) < in_a_burst:
        message = f"Its memory limit is {limit}. With thousands of waiting claims this sidecar needs more than that."
        yield _finding(sidecar, "warning", message, remedy)


def _start_seconds(sidecar: InstalledSidecar) -> float:
    """Start-up is bound by one core, or by the CPU limit if that is less."""
    limit = parse_number(str(sidecar.container.resources.limits.get("cpu", 0)))
    return START_CPU_SECONDS / float(min(limit or 1, 1))


def _cpu(sidecar: InstalledSidecar) -> Iterator[Finding]:
    seconds = _start_seconds(sidecar)
    if seconds > SLOW_START_SECONDS:
        limit = sidecar.container.resources.limits["cpu"]
        message = f"Under its CPU limit of {limit}, this sidecar takes about {seconds:.0f} s to start."
        yield _finding(sidecar, "warning", message, "Raise resources.limits.cpu to 100m, or remove that limit.")


def _probes(sidecar: InstalledSidecar) -> dict[str, Probe]:
    container = sidecar.container
    probes = {
        "startupProbe": container.startup_probe,
        "livenessProbe": container.liveness_probe,
        "readinessProbe": container.readiness_probe,
    }
    return {name: probe for name, probe in probes.items() if probe and _asks_the_sidecar(sidecar, probe)}


def _asks_the_sidecar(sidecar: InstalledSidecar, probe: Probe) -> bool:
    """A pod's containers share their ports, so a probe may be answered by another container."""
    if probe.http_get is None or sidecar.settings.http_endpoint is None:
        return False
    named_ports = {port.name: str(port.container_port) for port in sidecar.container.ports}
    _, own_port = sidecar.settings.http_endpoint
    probed = str(probe.http_get.port)
    return named_ports.get(probed, probed) == str(own_port)


def _probe_targets(sidecar: InstalledSidecar) -> Iterator[Finding]:
    for name, probe in _probes(sidecar).items():
        path = "/" + probe.http_get.path.partition("?")[0].removeprefix("/") if probe.http_get else ""
        if path not in (*HEALTH_PATHS, sidecar.settings.metrics_path):
            message = f"Its {name} asks for {path}, which this sidecar does not serve."
            yield _finding(sidecar, "problem", message, f"Change the path to one of {', '.join(HEALTH_PATHS)}.")


def _probe_patience(sidecar: InstalledSidecar) -> Iterator[Finding]:
    """The kubelet holds the liveness probe back until the startup probe has passed."""
    name = "startupProbe" if sidecar.container.startup_probe else "livenessProbe"
    probe = _probes(sidecar).get(name)
    if probe is None:
        return
    # The port is open early in the start, so a probe waits out its timeout instead of being refused.
    between_tries = max(probe.period_seconds, probe.timeout_seconds)
    patience = probe.initial_delay_seconds + between_tries * (probe.failure_threshold - 1) + probe.timeout_seconds
    seconds = _start_seconds(sidecar)
    if patience < seconds:
        message = f"Its {name} gives up after {patience} s, but this sidecar takes about {seconds:.0f} s to start."
        remedy = f"Raise resources.limits.cpu, or set the probe's initialDelaySeconds to {math.ceil(seconds)}."
        yield _finding(sidecar, "problem", message, remedy)
