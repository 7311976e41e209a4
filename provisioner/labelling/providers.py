"""Where the webhook learns a disk's place. `Disk` and `Provider` are public: see docs/labelling.md."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.metadata import EntryPoint, entry_points
from typing import NamedTuple, Protocol

from provisioner.errors import Refusal, UsageError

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


def checked_disks(answer: object, driver: str) -> list[Disk]:
    """What a provider's `find` has returned. Raises Refusal if that is not what `Provider` promises."""
    try:
        return [_checked_disk(disk) for disk in _items(answer, "the result", "a list of Disk")]
    except Exception as error:  # A generator runs other people's code.
        raise Refusal(
            f"The provider for {driver} gave an answer that cannot be used: {str(error)[:500]}.",
            "Report this to the provider's makers.",
        ) from None


def _checked_disk(disk: object) -> Disk:
    if not hasattr(disk, "segments"):
        raise TypeError(f"the result holds a {type(disk).__name__}, not a Disk")
    region = getattr(disk, "region", "") or ""
    if not isinstance(region, str):
        raise TypeError(f"a disk's region is a {type(region).__name__}, not a str")
    segments = []
    for segment in _items(disk.segments, "a disk's segments", "a list of mappings"):
        if not isinstance(segment, Mapping) or not all(isinstance(text, str) for text in (*segment, *segment.values())):
            raise TypeError(f"the segment {segment!r} is not a mapping from str to str")
        segments.append(segment)
    return Disk(segments, region)


def _items(value: object, what: str, expected: str) -> Iterable[object]:
    if not isinstance(value, Iterable) or isinstance(value, str | bytes | Mapping | Disk):
        raise TypeError(f"{what} must be {expected}, but it is a {type(value).__name__}")
    return value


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
            if not isinstance(provider.driver, str) or not provider.driver:
                raise TypeError("its attribute `driver` must be the name of a CSI driver")
            log.info("The provider %s serves %s", name, provider.driver)
            providers.append(provider)
        except Exception as error:  # Other people's code.
            if names:
                raise UsageError(f"The provider {name} cannot start: {error}") from None
            log.info("The provider %s is off: %s", name, error)
    return providers
