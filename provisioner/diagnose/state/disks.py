"""Asks a driver, or EC2, for its disks. No call changes anything."""

import asyncio
import logging
from typing import NamedTuple

from provisioner.errors import UsageError
from provisioner.labelling.ec2 import ClusterDisk, Ec2Disks

CONNECT_SECONDS = 5
_CALL_SECONDS = 60


class DriverDisks(NamedTuple):
    driver: str
    ids: list[str] | None  # None if the driver cannot list its volumes.


class EbsDisks(NamedTuple):
    cluster_id: str
    volumes: list[ClusterDisk]


def list_ebs_disks(cluster_id: str) -> EbsDisks:
    return EbsDisks(cluster_id, Ec2Disks(read_timeout=_CALL_SECONDS, attempts=3).owned_by(cluster_id))


async def list_driver_disks(address: str, connect_seconds: float = CONNECT_SECONDS) -> DriverDisks:
    # gRPC is slow to import, and most runs do not need it.
    from provisioner.csi.connection import ReadOnlyDriver
    from provisioner.csi.errors import CallFailed
    from provisioner.csi.listing import list_volumes

    logging.getLogger("provisioner.csi").setLevel(logging.ERROR)
    async with ReadOnlyDriver(address, _CALL_SECONDS) as driver:
        try:
            identity = await asyncio.wait_for(driver.connect(), connect_seconds)
        except TimeoutError:
            raise UsageError(
                f"No driver is ready at {address} after {connect_seconds} s. Check --csi-address."
            ) from None
        if "LIST_VOLUMES" not in identity.capabilities:
            return DriverDisks(identity.name, None)
        try:
            return DriverDisks(identity.name, [volume.volume_id for volume in await list_volumes(driver)])
        except CallFailed as failure:
            raise UsageError(f"Cannot list the disks of {identity.name}: {failure}") from None
