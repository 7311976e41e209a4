"""ListVolumes, page by page."""

from collections.abc import Callable

from tenacity import retry, retry_if_exception, stop_after_attempt

from provisioner.csi import csi_pb2 as pb
from provisioner.csi.connection import Driver
from provisioner.csi.errors import CallFailed

PAGE_SIZE = 500
_TRIES = 3


def _token_expired(failure: BaseException) -> bool:
    """The specification's answer to a token that is no longer valid. The list must then start again."""
    return isinstance(failure, CallFailed) and failure.code == "ABORTED"


@retry(retry=retry_if_exception(_token_expired), stop=stop_after_attempt(_TRIES), reraise=True)
async def list_volumes(driver: Driver, on_page: Callable[[list[pb.Volume]], None] = lambda _: None) -> list[pb.Volume]:
    """The driver's volumes, each once. Raises CallFailed.

    `on_page` is given each page as it arrives, for a caller that may not need them all.
    """
    found: dict[str, pb.Volume] = {}  # Pages may repeat a volume.
    token = ""
    used_tokens = set()
    while True:
        request = pb.ListVolumesRequest(max_entries=PAGE_SIZE, starting_token=token)
        page = await driver.call("ListVolumes", request, pb.ListVolumesResponse)
        volumes = [entry.volume for entry in page.entries]
        on_page(volumes)
        found |= {volume.volume_id: volume for volume in volumes}
        token = page.next_token
        if not token:
            return list(found.values())
        if token in used_tokens:
            raise CallFailed("ListVolumes", "INTERNAL", "the driver gives the same page again and again")
        used_tokens.add(token)
