"""Asks a driver for its name and its disks. It sends no call that changes anything."""

import asyncio
from typing import NamedTuple

from provisioner.csi.connection import ReadOnlyDriver
from provisioner.csi.errors import CallFailed
from provisioner.csi.listing import list_volumes
from provisioner.errors import UsageError

CONNECT_SECONDS = 5
_CALL_SECONDS = 60


class Disks(NamedTuple):
    """`ids` is None if the driver cannot list its volumes."""

    driver: str
    ids: list[str] | None


async def list_disks(address: str) -> Disks:
    async with ReadOnlyDriver(address, _CALL_SECONDS) as driver:
        try:
            identity = await asyncio.wait_for(driver.connect(), CONNECT_SECONDS)
        except TimeoutError:
            raise UsageError(
                f"No driver is ready at {address} after {CONNECT_SECONDS} s. Check --csi-address."
            ) from None
        if "LIST_VOLUMES" not in identity.capabilities:
            return Disks(identity.name, None)
        try:
            return Disks(identity.name, [volume.volume_id for volume in await list_volumes(driver)])
        except CallFailed as failure:
            raise UsageError(f"Cannot list the disks of {identity.name}: {failure}") from None
