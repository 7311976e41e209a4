"""Asks a driver for its name and its disks. It sends no call that changes anything."""

import asyncio
from typing import NamedTuple

from provisioner.csi import csi_pb2 as pb
from provisioner.csi.connection import Driver
from provisioner.csi.errors import CallFailed
from provisioner.errors import UsageError

CONNECT_SECONDS = 5
_CALL_SECONDS = 60
_PAGE = 500
_TRIES = 3


class Disks(NamedTuple):
    """`ids` is None if the driver cannot list its volumes."""

    driver: str
    ids: list[str] | None


async def list_disks(address: str) -> Disks:
    async with Driver(address, _CALL_SECONDS) as driver:
        try:
            identity = await asyncio.wait_for(driver.connect(), CONNECT_SECONDS)
        except TimeoutError:
            raise UsageError(
                f"No driver is ready at {address} after {CONNECT_SECONDS} s. Check --csi-address."
            ) from None
        if "LIST_VOLUMES" not in identity.capabilities:
            return Disks(identity.name, None)
        tries = 0
        while True:
            try:
                return Disks(identity.name, await _all_pages(driver))
            except CallFailed as failure:
                tries += 1
                # ABORTED means that the token has expired, and the list must be started again.
                if failure.code != "ABORTED" or tries == _TRIES:
                    raise UsageError(f"Cannot list the disks of {identity.name}: {failure}") from None


async def _all_pages(driver: Driver) -> list[str]:
    ids: list[str] = []
    token, seen = "", set()
    while True:
        request = pb.ListVolumesRequest(max_entries=_PAGE, starting_token=token)
        reply = await driver.call("ListVolumes", request, pb.ListVolumesResponse)
        ids += [entry.volume.volume_id for entry in reply.entries]
        if not (token := reply.next_token):
            return ids
        if token in seen:
            raise UsageError(f"The driver {driver.identity.name} gives the same page of ListVolumes again and again.")
        seen.add(token)
