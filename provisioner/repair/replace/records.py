"""What a repair has begun, stored in the cluster so that a run from any machine can finish it.

A record has whole PVs, which a later run creates with an administrator's rights, and whose mount options can hold
passwords. So it is a Secret in a namespace of its own, and no annotation that a claim's owner could read or forge.
"""

import secrets
from contextlib import suppress
from enum import StrEnum
from typing import Literal

import msgspec

from provisioner.errors import Refusal
from provisioner.kube.api.resources import SECRETS
from provisioner.kube.api.types import Object, Reference
from provisioner.kube.client import Client, Json
from provisioner.kube.errors import Conflict, Forbidden, NotFound
from provisioner.repair.replace.manifests import Manifest, VolumeChange
from provisioner.volumes.repairs import Operation

NAMESPACE = "csi-provisioner-repair"
_TYPE = "csi-provisioner/repair"


class Stage(StrEnum):
    """Of a move or a rebind. A conversion is always finished, unless the API server refuses its new PV."""

    PREPARING = "preparing"  # The pods run, on the original PVs.
    HOLDING = "holding"  # The PVs are being held, and the pods stopped.
    COPYING = "copying"  # Nothing has written to the disks since this stage began.
    COMMITTED = "committed"  # From here there is only the way forward.
    UNDOING = "undoing"
    WAITING = "waiting"  # It is done or undone, and only keeps a pod that has not come back counted as down.


class Member(msgspec.Struct, rename="camel", omit_defaults=True):
    """One PV, with its claim."""

    original: Manifest  # Ready to be created.
    uid: str  # The original's.
    claim_status: Json = {}  # What Kubernetes forgets while a claim is Lost.
    change: VolumeChange | None = None  # Of a conversion.
    class_name: str = ""  # Of a move: the new disk's class.
    snapshot_class: str = ""
    held_uid: str = ""  # Of the held PV. Under any other, a pod may have written since.
    incoming: Manifest | None = None  # The PV whose disk the claim gets, under its own name.
    successor: Manifest | None = None  # The same under the original's name, as it is to be in the end.

    @property
    def name(self) -> str:
        return str(self.original["metadata"]["name"])

    @property
    def claim(self) -> Reference:
        """Without a UID if no claim is bound to the PV."""
        return msgspec.convert(self.original["spec"].get("claimRef", {}), Reference)


class Target(msgspec.Struct, rename="camel"):
    """Where a move goes. The new disks are made for this node."""

    zone: str
    node: str
    node_labels: dict[str, str]
    from_zones: list[str]


def _new_id() -> str:
    return secrets.token_hex(5)


class Record(msgspec.Struct, rename="camel"):
    """The members of a move or a rebind are all of one namespace, and change together or not at all."""

    operation: Operation
    members: list[Member]
    id: str = msgspec.field(default_factory=_new_id)
    stage: Stage = Stage.PREPARING
    target: Target | None = None
    ready_pods: int = 0  # How many pods were ready on the claims before the first was stopped.
    had_pods: bool = False  # Whether any pod used the claims then, even a Pending one.
    stopped_at: float | None = None  # Seconds since the epoch.
    version: Literal[1] = 1

    @property
    def name(self) -> str:
        return f"{self.operation}-{self.id}"

    @property
    def namespace(self) -> str:
        return self.members[0].claim.namespace


class _Secret(Object, frozen=True):
    data: dict[str, bytes] = {}  # noqa: RUF012 - msgspec gives each object its own copy.


class Unreadable(Refusal):
    def __init__(self, name: str) -> None:
        super().__init__(
            f"The record of an unfinished repair, Secret {NAMESPACE}/{name}, cannot be read.",
            "Finish that repair with the release that began it.",
        )


async def read_records(client: Client) -> list[Record]:
    """Raises Unreadable, since any PV may be one of that record's."""
    records = []
    for secret in await client.list_all(SECRETS, _Secret, NAMESPACE, {"fieldSelector": f"type={_TYPE}"}):
        try:
            records.append(msgspec.json.decode(secret.data.get("record", b""), type=Record))
        except msgspec.DecodeError:
            raise Unreadable(secret.metadata.name) from None
    return records


async def records_if_permitted(client: Client) -> list[Record]:
    """For a plan. Without the records, it still sees the marks on the PVs."""
    with suppress(Forbidden):
        return await read_records(client)
    return []


async def create_record(client: Client, record: Record) -> None:
    with suppress(Conflict):  # The answer to an earlier try was lost.
        await client.create(SECRETS, msgspec.Raw, _secret_of(record), NAMESPACE)


async def save_record(client: Client, record: Record) -> None:
    try:
        await client.update(SECRETS, msgspec.Raw, _secret_of(record))
    except NotFound:
        await create_record(client, record)


async def delete_record(client: Client, record: Record) -> None:
    await client.delete(SECRETS, record.name, NAMESPACE)


def _secret_of(record: Record) -> Json:
    metadata = {"name": record.name, "namespace": NAMESPACE}
    return {"metadata": metadata, "type": _TYPE, "data": {"record": msgspec.json.encode(record)}}
