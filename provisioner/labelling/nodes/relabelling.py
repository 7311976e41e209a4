"""Carries out label-nodes, once or for as long as it watches."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress

from provisioner.errors import UsageError
from provisioner.kube.api.pods import Pod
from provisioner.kube.api.resources import NAMESPACES, NODES, PODS, VOLUMES
from provisioner.kube.api.types import NodeWithSpec, Object, Reference, Volume
from provisioner.kube.client import Client
from provisioner.kube.errors import ApiError
from provisioner.kube.events import Recorder
from provisioner.kube.informer import Informer
from provisioner.labelling.nodes.impact import Move
from provisioner.labelling.nodes.labels import (
    Keys,
    Machine,
    MachineSource,
    Placement,
    Relabel,
    machine,
    relabels,
)
from provisioner.topology.segments import short_list

_RUNNING = {"fieldSelector": "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed"}
_PAUSE_SECONDS = 0.5  # Nodes that join together are served together.
_RETRY_SECONDS = 5
_FLUSH_SECONDS = 10


@asynccontextmanager
async def recording(client: Client) -> AsyncIterator[Recorder]:
    """A recorder that sends what is left of its events before the command ends."""
    recorder = Recorder(client, "csi-provisioner-label-nodes")
    sending = asyncio.create_task(recorder.run())
    try:
        yield recorder
    finally:
        with suppress(TimeoutError):
            await asyncio.wait_for(recorder.flush(), _FLUSH_SECONDS)
        sending.cancel()


class Relabelling:
    """Without a `recorder` it only plans: it writes nothing."""

    def __init__(
        self, client: Client, source: MachineSource, keys: Keys, recorder: Recorder | None, say: Callable[[str], None]
    ) -> None:
        self._client = client
        self._source = source
        self._keys = keys
        self._recorder = recorder
        self._say = say
        self._shown: list[Relabel] = []
        self._trouble = ""

    async def once(self) -> bool:
        """Returns whether every write went through."""
        nodes = {node.metadata.name: machine(node) for node in await self._client.list_all(NODES, NodeWithSpec)}
        placements = await asyncio.to_thread(self._source, nodes)
        planned = self._shown = relabels(nodes, placements, self._keys)
        done = await self._carry_out(nodes, planned, check=True)
        self._summarise(nodes, placements, len(planned), len(done))
        return len(done) == len(planned)

    async def watch(self, interval: float) -> None:
        """Trouble at the start ends it. Later, it changes nothing while the source cannot tell."""
        informer = Informer(self._client, NODES, NodeWithSpec, machine)
        changed = asyncio.Event()
        informer.listeners.append(lambda *_: changed.set())
        await self.once()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(informer.run())
            await informer.synced.wait()
            self._say("Watching for moves.")
            while True:
                changed.clear()
                began = time.monotonic()
                succeeded = await self._follow(informer.items)
                await asyncio.sleep(min(_PAUSE_SECONDS, interval) if succeeded else _RETRY_SECONDS)
                with suppress(TimeoutError):
                    await asyncio.wait_for(changed.wait(), began + interval - time.monotonic())

    async def _follow(self, cached: dict[str, Machine]) -> bool:
        """Returns whether every write went through."""
        nodes = dict(cached)
        try:
            planned = relabels(nodes, await asyncio.to_thread(self._source, nodes), self._keys)
        except UsageError as error:
            if self._trouble != str(error):
                self._say(str(error))
            self._trouble = str(error)
            return True
        self._trouble = ""
        if not self._recorder and planned == self._shown:
            return True
        self._shown = planned
        done = await self._carry_out(nodes, planned, check=False)
        for change in done:
            # The watch may lag behind our write, and the move must not be reported twice.
            if self._recorder and cached.get(change.node) == change.before:
                cached[change.node] = change.after
        return len(done) == len(planned)

    async def _carry_out(self, nodes: Mapping[str, Machine], planned: list[Relabel], *, check: bool) -> list[Relabel]:
        """Listing every pod is expensive, so without `check` only a move leads to it, and not a node that joins."""
        done = [change for change in planned if await self._relabel(change)]
        if done and (check or any(change.is_move for change in done)):
            await self._report(nodes, done)
        return done

    async def _relabel(self, change: Relabel) -> bool:
        if self._recorder:
            try:
                await self._client.patch(
                    NODES, change.node, {"metadata": {"uid": change.before.uid, "labels": change.labels}}
                )
            except ApiError as error:
                self._say(f"failed {change.node}: {error}")
                return False
            if change.is_move:
                about = Reference("v1", "Node", "", change.node, change.before.uid)
                self._recorder.normal(about, "NodeMoved", f"Node {change.node} has moved. {change}")
        self._say(f"{'move  ' if change.is_move else 'label '} {change.node}: {change}")
        return True

    async def _report(self, nodes: Mapping[str, Machine], changes: Sequence[Relabel]) -> None:
        try:
            pods = await self._client.list_all(PODS, Pod, query=_RUNNING)
            namespaces = await self._client.list_all(NAMESPACES, Object)
            volumes = await self._client.list_all(VOLUMES, Volume)
        except ApiError as error:
            self._say(f"Cannot tell what the new labels break. {error}")
            return
        move = Move(nodes, changes)
        for broken in (*move.broken_pods(pods, namespaces), *move.broken_volumes(volumes, pods)):
            self._say(f"{'broken' if self._recorder else 'would break:'} {broken.message}")
            if self._recorder:
                self._recorder.warning(*broken)

    def _summarise(
        self, nodes: Mapping[str, Machine], placements: Mapping[str, Placement], planned: int, done: int
    ) -> None:
        unknown = sorted(nodes.keys() - placements.keys())
        absent = sorted(placements.keys() - nodes.keys())
        if unknown:
            self._say(f"Not in the source, so left alone: {short_list(unknown)}.")
        if absent:
            self._say(f"In the inventory, but not in the cluster: {short_list(absent)}.")
        rest = f"{len(nodes) - len(unknown) - planned} already right, {len(unknown)} left alone."
        if self._recorder:
            self._say(f"{done} labelled, {rest}" + (f" {planned - done} failed." if done < planned else ""))
        else:
            self._say(f"{planned} to label, {rest}" + (" Nothing was changed: add --apply." if planned else ""))
