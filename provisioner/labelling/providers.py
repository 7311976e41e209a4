"""Where the webhook learns a disk's place. `Disk` and `Provider` are public: see docs/webhook.md."""

import logging
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import EntryPoint, entry_points
from typing import NamedTuple, Protocol

from provisioner.errors import UsageError

__all__ = ["Disk", "Provider"]

log = logging.getLogger(__name__)
_GROUP = "csi_provisioner.providers"
_BUILT_IN = EntryPoint("ec2", "provisioner.labelling.ec2:Ec2Disks", _GROUP)


class Disk(NamedTuple):
    """`segments` are the places that reach it, as its CSI driver would report them; none means everywhere."""

    segments: Sequence[Mapping[str, str]]
    region: str = ""


class Provider(Protocol):
    @property
    def driver(self) -> str:
        """The name of the CSI driver whose disks it knows."""

    async def find(self, handle: str) -> Sequence[Disk]:
        """Every disk that this volume handle may mean. Any exception says that the provider is down."""


def load(names: Sequence[str]) -> list[Provider]:
    """The named providers or, without names, all that are installed and can start."""
    installed = {point.name: point for point in (_BUILT_IN, *entry_points(group=_GROUP))}
    providers = []
    for name in dict.fromkeys(names or installed):
        if name not in installed:
            raise UsageError(f"No provider is named {name!r}. Installed: {', '.join(sorted(installed))}.")
        try:
            make: Callable[[], Provider] = installed[name].load()
            provider = make()
            log.info("The provider %s serves %s", name, provider.driver)
            providers.append(provider)
        except Exception as error:  # Other people's code.
            if names:
                raise UsageError(f"The provider {name} cannot start: {error}") from None
            log.info("The provider %s is off: %s", name, error)
    return providers
