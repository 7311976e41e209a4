"""Measures the subcommands, each as a whole process. A function here yields the figures of one run after another."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from hack.bench import BenchError, dumps
from hack.bench.results import Figures
from provisioner.devcluster import objects
from provisioner.devcluster.moving import pods_become_ready, snapshot_class, start_snapshotter
from provisioner.devcluster.objects import Object
from provisioner.devcluster.plane import ControlPlane
from provisioner.devcluster.processes import accepts, environment_without, python_command
from provisioner.devcluster.waiting import eventually

_NAMESPACES = 20
# What json.load does, but also for a file with a byte order mark or with several Lists.
_JSON_LOAD = """
import json, sys
text, end, lists = open(sys.argv[1], encoding="utf-8-sig", newline="").read(), 0, []
while (start := text.find("{", end)) >= 0:
    loaded, end = json.JSONDecoder().raw_decode(text, start)
    lists.append(loaded)
"""
# Linux counts the peak memory of a parent into its child's, so a small process starts each command and tells its costs.
_LAUNCHER = """
import os, sys
_, ending, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)
print("\\n", os.waitstatus_to_exitcode(ending), usage.ru_utime + usage.ru_stime, usage.ru_maxrss, end="")
"""


class _Command(NamedTuple):
    """With the status that it must end with, and words that it must print."""

    title: str
    argv: Sequence[str]
    status: int
    words: str


class _Dump:
    """A dump of `dumps.cluster_with_stuck_pods`, and what is asked of it. A plan has a replica for each node."""

    def __init__(self, program: Sequence[str], folder: Path, nodes: int, piped: bool = False) -> None:
        folder.mkdir()
        self._program = program
        self._piped = piped
        self._stuck_pods = nodes // dumps.NODES_PER_STUCK_POD
        self.file = folder / "dump.json"
        self.nodes = nodes

    def usual_commands(self) -> list[_Command]:
        stuck = 2 * self._stuck_pods  # Each has a Pending claim.
        return [
            _Command("explain -A", self._argv("explain", "-A"), 1, f"{stuck:,} are stuck"),
            self._plan("plan", dumps.stateful_set(self.nodes)),
            _Command("volumes", self._argv("volumes"), 0, f"{self.nodes + self._stuck_pods:,} PVs"),
        ]

    def harder_commands(self) -> list[_Command]:
        odd_pods = self.file.with_name("odd-pods.json")
        dumps.write(odd_pods, chain.from_iterable(map(dumps.stuck_in_its_own_way, range(self._stuck_pods))))
        explain = self._argv("explain", "-A", "-f", str(odd_pods))
        manifests = dumps.harder_stateful_sets(self.nodes)
        return [
            _Command("explain -A with distinct causes", explain, 1, f"{3 * self._stuck_pods:,} are stuck"),
            *(self._plan(f"plan with {what}", manifest) for what, manifest in manifests.items()),
        ]

    def measure(self, commands: Sequence[_Command]) -> Figures:
        size = self.file.stat().st_size / 2**20
        reference = timed("json.load", [sys.executable, "-c", _JSON_LOAD, str(self.file)], 0)[0]["CPU of json.load, s"]
        figures = {"Size of the dump, MiB": size, "CPU of json.load, s": reference}
        for command in commands:
            costs, _ = timed(*command, piped=self.file if self._piped else None)
            cpu, memory = f"CPU of {command.title}", f"Peak memory of {command.title}"
            figures[f"{cpu}, s"] = costs[f"{cpu}, s"]
            figures[f"{cpu} ÷ json.load"] = costs[f"{cpu}, s"] / reference
            figures[f"{memory}, MiB"] = costs[f"{memory}, MiB"]
            figures[f"{memory} ÷ the dump"] = costs[f"{memory}, MiB"] / size
        return figures

    def _plan(self, title: str, manifest: Object) -> _Command:
        file = self.file.with_name(f"{title}.json")
        file.write_text(json.dumps(manifest))
        return _Command(title, self._argv("plan", "-f", str(file)), 0, f"{self.nodes:,} of {self.nodes:,} pods can be")

    def _argv(self, *words: str) -> list[str]:
        return [*self._program, *words, "-f", "-" if self._piped else str(self.file)]


def explain_and_plan(program: Sequence[str], nodes: int) -> Iterator[Figures]:
    """On a dump as kubectl prints it, and on one of a tenth of the nodes, for the growth of each command's cost."""
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"large": nodes, "small": max(nodes // 10, 10)}
        large, small = (_Dump(program, Path(folder, name), size) for name, size in sizes.items())
        for dump in (large, small):
            dumps.write(dump.file, dumps.cluster_with_stuck_pods(dump.nodes))
        while True:
            figures = large.measure(large.usual_commands() + large.harder_commands())
            for command in small.usual_commands() + small.harder_commands():
                cpu = f"CPU of {command.title}, s"
                growth = figures[cpu] / timed(*command)[0][cpu]
                figures[f"CPU of {command.title}, {large.nodes:,} ÷ {small.nodes:,} nodes"] = growth
            yield figures


def other_form(program: Sequence[str], nodes: int, form: str, piped: bool = False) -> Iterator[Figures]:
    """`form` is one of dumps.FORMS."""
    with tempfile.TemporaryDirectory() as folder:
        dump = _Dump(program, Path(folder, "dump"), nodes, piped)
        dumps.FORMS[form](dump.file, nodes)
        while True:
            yield dump.measure(dump.usual_commands())


def compare(program: Sequence[str], nodes: int, volumes: int) -> Iterator[Figures]:
    """Every PV is one that this sidecar would have translated."""
    with tempfile.TemporaryDirectory() as folder:
        dump = Path(folder, "dump.json")
        dumps.write(dump, dumps.cluster_of_the_go_sidecar(nodes, volumes))
        command = [*program, "compare", "--driver", dumps.DRIVER, "-f", str(dump), "-o", "json"]
        while True:
            figures, output = timed("compare", command, 0)
            translated = {difference["volume"] for difference in json.loads(output)["differences"]}
            if len(translated) != volumes:
                raise BenchError(f"compare found {len(translated):,} translated PVs among {volumes:,}.")
            yield figures | {"Size of the dump, MB": dump.stat().st_size / 1e6}


def upgrade_volumes(program: Sequence[str], volumes: int) -> Iterator[Figures]:
    """Converts Bound PVs that name a driver's own key. Each run has a new control plane."""
    while True:
        with ControlPlane() as cluster:
            _add_bound_volumes(cluster, volumes)
            flags = [f"--kubeconfig={cluster.kubeconfig()}", f"--backup-dir={cluster.folder / 'backups'}"]
            figures, _ = timed("upgrade-volumes", [*program, "upgrade-volumes", "--vendor-keys", "--apply", *flags], 0)
            converted, bound = sum(map(_is_converted, cluster.api.list("PersistentVolume"))), _bound_claims(cluster)
        if not converted == bound == volumes:
            raise BenchError(f"Of {volumes:,} PVs, {converted:,} are converted and {bound:,} have a Bound claim.")
        yield figures


def move(program: Sequence[str], claims: int, at_once: int) -> Iterator[Figures]:
    """Empties a zone of a StatefulSet's replicas. The mock driver and the pods take no time, so this is our share."""
    while True:
        with ControlPlane() as cluster, pods_become_ready(cluster.api):
            _add_running_replicas(cluster, program, claims)
            flags = [f"--kubeconfig={cluster.kubeconfig()}", f"--max-unavailable={at_once}", "-o", "json"]
            figures, output = timed("move", [*program, "move", "-A", "--from-zone=a", "--apply", *flags], 0)
            moved = [pod for pod in cluster.api.list("Pod") if pod["spec"].get("nodeName") == "b-1"]
        if len(moved) != claims:
            raise BenchError(f"Of {claims:,} pods, {len(moved):,} have moved.")
        downtimes = [group["downtimeSeconds"] for group in json.loads(output)["groups"]]
        yield figures | {"Median downtime of a pod, s": statistics.median(downtimes)}


def _add_running_replicas(cluster: ControlPlane, program: Sequence[str], count: int) -> None:
    api, workspace, socket = cluster.api, cluster.workspace, cluster.folder / "csi.sock"
    env = environment_without("KUBECONFIG", "KUBERNETES_") | {"POD_NAMESPACE": objects.CSI}
    driver = [*python_command("csi_provisioner_drivers.mock.main:main"), f"--endpoint=unix://{socket}"]
    workspace.child("driver", driver, env, lambda: accepts(socket)).start()
    start_snapshotter(cluster, workspace, socket, env)
    workspace.child(
        "sidecar", [*program, f"--csi-address={socket}", f"--kubeconfig={cluster.kubeconfig()}"], env
    ).start()
    cluster.controller_manager.command.append("--pvclaimbinder-sync-period=15s")
    cluster.controller_manager.start()
    cluster.scheduler.start()
    api.create_all([*objects.zonal_nodes(["a", "b"]), objects.storage_class("fast"), snapshot_class("snap")])
    api.create_all(objects.claim(f"data-db-{number}", "fast", node="a-1") for number in range(count))
    api.create(objects.stateful_set("db", "fast", count))
    eventually(lambda: len(api.list("Pod", fields="status.phase=Running")) == count, 600, "the pods")


def timed(
    title: str, command: Sequence[str], status: int, words: str = "", piped: Path | None = None
) -> tuple[Figures, str]:
    """Its costs and its output. A run counts only if it ends with this status and prints these words."""
    began = time.monotonic()
    with subprocess.Popen(["cat", piped or "/dev/null"], stdout=subprocess.PIPE) as feeder:
        launched = [sys.executable, "-S", "-c", _LAUNCHER, *command]
        printed = subprocess.run(launched, stdin=feeder.stdout, stdout=subprocess.PIPE, text=True).stdout
    output, _, costs = printed.rpartition("\n")
    if costs.split()[:1] != [str(status)] or words not in output:
        raise BenchError(f"{title} did not end as it should:\n{output[:2000]}")
    _, cpu, peak_kib = map(float, costs.split())
    figures = {
        f"{title}, s": time.monotonic() - began,
        f"CPU of {title}, s": cpu,
        f"Peak memory of {title}, MiB": peak_kib / 1024,
    }
    return figures, output


def _add_bound_volumes(cluster: ControlPlane, count: int) -> None:
    def new_claim(number: int) -> Object:
        bound = {"annotations": {"pv.kubernetes.io/bind-completed": "yes"}}
        namespace = f"team-{number % _NAMESPACES}"
        return objects.claim(f"data-{number}", "gp3", namespace=namespace, metadata=bound, volumeName=f"pv-{number}")

    api = cluster.api
    api.create_all(objects.zonal_nodes(dumps.ZONES, 10, dumps.DRIVER_ZONE, dumps.DRIVER))
    api.create_all(objects.named("Namespace", f"team-{number}") for number in range(_NAMESPACES))
    claims = api.create_all(map(new_claim, range(count)))
    api.create_all(dumps.volume_of_the_go_sidecar(number, claim) for number, claim in enumerate(claims))
    # Kubernetes' default. The tests' period of one second would keep the PV controller busy with this many claims.
    cluster.controller_manager.command.append("--pvclaimbinder-sync-period=15s")
    cluster.controller_manager.start()
    while _bound_claims(cluster) < count:
        time.sleep(3)


def _bound_claims(cluster: ControlPlane) -> int:
    return sum(claim["status"]["phase"] == "Bound" for claim in cluster.api.list("PersistentVolumeClaim"))


def _is_converted(volume: Object) -> bool:
    return objects.ZONE in objects.affinity(volume)[0] and volume["spec"]["persistentVolumeReclaimPolicy"] == "Delete"
