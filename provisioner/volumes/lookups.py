"""The objects that a claim refers to, and the interface through which the pure code asks for them.

The sidecar fills the interface with API calls, so its methods are coroutines. The read-only commands fill it from a
snapshot; their coroutines never wait, and `at_once` runs them without an event loop.
"""

from collections.abc import Coroutine, Mapping, Sequence
from typing import Protocol, TypeVar

from provisioner.kube.api.storage import AttributesClass
from provisioner.kube.api.types import Claim, Volume
from provisioner.volumes.sources import Content, Grant, VolumeSnapshot

T = TypeVar("T")


class NotKnown(Exception):
    """A snapshot of the cluster cannot tell whether the object exists, or in what state. Its check is left out.

    A live look-up never raises this: a request would go to the driver without its source.
    """


class Lookups(Protocol):
    """None means that the object does not exist. Any error but NotKnown passes through to the caller."""

    async def claim(self, namespace: str, name: str) -> Claim | None: ...

    async def volume(self, name: str) -> Volume | None: ...

    async def snapshot(self, namespace: str, name: str) -> VolumeSnapshot | None: ...

    async def snapshot_content(self, name: str) -> Content | None: ...

    async def attributes_class(self, name: str) -> AttributesClass | None: ...

    async def reference_grants(self, namespace: str) -> Sequence[Grant] | None:
        """None if the ReferenceGrant CRD is not installed."""

    async def node_labels(self, name: str) -> Mapping[str, str] | None:
        """Asked only in per-node mode, where no Nodes are watched, and only if the driver's topology is not enough."""


def at_once(coroutine: Coroutine[object, None, T]) -> T:
    """The result of a coroutine whose look-ups all answer from memory."""
    try:
        coroutine.send(None)
    except StopIteration as finished:
        result: T = finished.value
        return result
    coroutine.close()
    raise RuntimeError("A look-up waited for I/O, so its caller must be awaited in an event loop.")
