"""The read-only commands against a real API server, with the benchmark's population and pods on its nodes."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack
from functools import partial

from hack.bench import dumps, population
from hack.bench.cluster import Cluster, Size, new_cluster
from hack.bench.commands import timed
from hack.bench.load import JSON, at_full_speed
from hack.bench.process import Process
from hack.bench.progress import say
from hack.bench.results import Figures
from provisioner.devcluster.objects import HOSTNAME, Object

_PODS = f"/api/v1/namespaces/{population.RESIDENTS}/pods"
_LISTS = ("nodes", "pods", "persistentvolumeclaims", "persistentvolumes")


def read_only_commands(program: Sequence[str], nodes: int) -> Iterator[Figures]:
    """Each node has ten pods, of which one has a volume. For every five nodes, a pod waits for an absent claim."""
    with asyncio.Runner() as runner:
        stack = AsyncExitStack()
        cluster = runner.run(stack.enter_async_context(new_cluster()))
        try:
            size = runner.run(_populate(cluster, nodes))
            manifest = cluster.plane.folder / "stateful-set.json"
            dumps.write(manifest, [dumps.stateful_set(nodes, population.ZONAL)])
            commands = [
                ("explain -A", ["explain", "-A"], 1, f"{nodes // dumps.NODES_PER_STUCK_POD:,} are stuck"),
                ("plan", ["plan", "-f", str(manifest)], 0, f"{nodes:,} of {nodes:,} pods can be"),
                ("volumes", ["volumes", "-A"], 0, f"{nodes:,} PVs"),
            ]
            kubeconfig = f"--kubeconfig={cluster.plane.kubeconfig()}"
            while True:
                figures = {"Nodes, pods, claims and PVs as JSON, MiB": size / 2**20}
                for title, words, status, answer in commands:
                    figures |= timed(title, [*program, *words, kubeconfig], status, answer)[0]
                yield figures
        finally:
            runner.run(stack.aclose())


async def _populate(cluster: Cluster, nodes: int) -> int:
    """Returns the bytes of the largest lists, as the API server sends them."""
    await cluster.grow(Size(nodes, nodes))
    say(f"Loading {nodes * dumps.PODS_PER_NODE:,} pods")
    await at_full_speed(partial(_add_pod, cluster), _pods(nodes))
    sizes = [len(await cluster.api.send("GET", f"/api/v1/{name}", accept=JSON)) for name in _LISTS]
    await Process(cluster.plane.apiserver).comes_to_rest(share=0.25)
    return sum(sizes)


def _pods(nodes: int) -> Iterator[Object]:
    for number in range(nodes):
        claim = population.bound_claim(number, 0)["metadata"]["name"]
        for slot in range(dumps.PODS_PER_NODE):
            app = f"app-{number // 20}-{slot}"
            # The cluster attaches two volumes to each node of its first half.
            spec: Object = {"nodeName": population.node_name(number if slot else number // 2)}
            if slot and slot % 2 == 0:
                spec["affinity"] = {"podAntiAffinity": {dumps.REQUIRED: [dumps.term(app, HOSTNAME)]}}
            yield dumps.pod(f"{app}-7d-{number}", population.RESIDENTS, app, [] if slot else [claim], **spec)
    for number in range(nodes // dumps.NODES_PER_STUCK_POD):
        yield dumps.pod(f"stuck-{number}", population.RESIDENTS, "stuck", [f"absent-{number}"])


async def _add_pod(cluster: Cluster, pod: Object) -> None:
    """The API server gives a new pod its UID, version and status, and wants its owner's UID and its account."""
    metadata = pod["metadata"]
    metadata["ownerReferences"][0]["uid"] = metadata["labels"]["app"]
    pod["spec"]["serviceAccountName"] = "default"
    del metadata["uid"], metadata["resourceVersion"]
    await cluster.api.send("POST", _PODS, pod)
    if "nodeName" in pod["spec"]:
        await cluster.api.merge(f"{_PODS}/{metadata['name']}/status", {"status": pod["status"]})
