"""A class's parameters, checked against the limits in the EC2 API reference. No I/O."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from grpc import StatusCode

from provisioner.csi import csi_pb2 as csi

from ..spec import GIB, Status, choose_size, invalid

# AWS's own driver and its managed IAM policy use the same tags.
VOLUME_NAME_TAG = "CSIVolumeName"
SNAPSHOT_NAME_TAG = "CSIVolumeSnapshotName"
OWNER_TAG = "ebs.csi.aws.com/cluster"

_TAG_PREFIX = "tagspecification"
_METADATA_TAGS = {
    f"csi.storage.k8s.io/{field}": f"kubernetes.io/created-for/{field}"
    for field in (
        "pv/name",
        "pvc/name",
        "pvc/namespace",
        "volumesnapshot/name",
        "volumesnapshot/namespace",
        "volumesnapshotcontent/name",
    )
}
_VOLUME_PARAMETERS = ("type", "iops", "iopsPerGB", "allowAutoIOPSPerGBIncrease", "throughput", "encrypted", "kmsKeyId")
# The sidecar acts on these old spellings, and passes them on as well.
_FOR_THE_SIDECAR = re.compile(r"fstype|csi[a-z]+secretname(space)?")
# Written by a claim's owner, so never made tags: IAM policies trust those.
_FROM_THE_CLAIM = ("csi.storage.k8s.io/pvc/annotations/", "csi.storage.k8s.io/pvc/labels/")


@dataclass(frozen=True)
class Limits:
    gib: tuple[int, int]
    iops: tuple[int, int] | None = None
    iops_per_gib: int | None = None
    # What a volume of any size gets unasked. A type with IOPS and no baseline must be told how many.
    baseline_iops: int = 0
    throughput: tuple[int, int] | None = None


TYPES = {
    "gp2": Limits((1, 16_384)),
    "gp3": Limits((1, 65_536), (3_000, 80_000), 500, 3_000, (125, 2_000)),
    "gp3a": Limits((1, 65_536), (1_000, 80_000), None, 3_000, (125, 2_000)),
    "io1": Limits((4, 16_384), (100, 64_000), 50),
    "io2": Limits((4, 65_536), (100, 256_000), 1_000),
    "io2a": Limits((4, 65_536), (100, 256_000)),
    "sc1": Limits((125, 16_384)),
    "st1": Limits((125, 16_384)),
    "standard": Limits((1, 1_024)),
}


@dataclass(frozen=True)
class VolumeClass:
    """Zero stands for a number that the class does not give."""

    type: str
    iops: int
    iops_per_gib: int
    may_raise_iops: bool
    throughput: int
    encrypted: bool
    kms_key: str
    tags: dict[str, str]

    def gib(self, wanted: csi.CapacityRange, snapshot_gib: int = 0) -> int:
        least, most = TYPES[self.type].gib
        gib = choose_size(wanted, GIB, smallest=max(least, snapshot_gib) * GIB, unit=GIB) // GIB
        if gib > most:
            raise Status(StatusCode.OUT_OF_RANGE, f"A {self.type} volume holds at most {most} GiB, not {gib}.")
        return gib

    def iops_at(self, gib: int) -> int:
        """The IOPS to ask EC2 for; zero to leave them to it."""
        limits = TYPES[self.type]
        if limits.iops is None:
            return 0
        least, most = limits.iops
        if limits.iops_per_gib:
            most = min(most, max(gib * limits.iops_per_gib, limits.baseline_iops))
        iops = self.iops or min(self.iops_per_gib * gib, most)
        if self.iops_per_gib and (self.may_raise_iops or limits.baseline_iops):
            iops = max(iops, least)
        if iops and not least <= iops <= most:
            remedy = "Change iops" if self.iops else 'Set allowAutoIOPSPerGBIncrease to "true", or change iopsPerGB'
            raise invalid(f"{gib} GiB of {self.type} take {least} to {most} IOPS, not {iops}. {remedy} or the size.")
        if self.type == "gp3" and self.throughput * 4 > (iops or limits.baseline_iops):
            raise invalid(f"A throughput of {self.throughput} MiB/s needs {self.throughput * 4} IOPS. Raise iops.")
        return iops


def volume_class(name: str, parameters: Mapping[str, str]) -> VolumeClass:
    given, tags = _split(parameters, _VOLUME_PARAMETERS, {VOLUME_NAME_TAG: name})
    result = VolumeClass(
        type=given.get("type", "gp3").lower(),
        iops=_number(given, "iops"),
        iops_per_gib=_number(given, "iopsPerGB"),
        may_raise_iops=_boolean(given, "allowAutoIOPSPerGBIncrease"),
        throughput=_number(given, "throughput"),
        encrypted=_boolean(given, "encrypted"),
        kms_key=given.get("kmsKeyId", ""),
        tags=tags,
    )
    _check(result)
    return result


def snapshot_tags(name: str, parameters: Mapping[str, str]) -> dict[str, str]:
    return _split(parameters, (), {SNAPSHOT_NAME_TAG: name})[1]


def _check(wanted: VolumeClass) -> None:
    limits = TYPES.get(wanted.type)
    if limits is None:
        raise invalid(f"There is no volume type {wanted.type!r}. Use one of {', '.join(TYPES)}.")
    if wanted.iops and wanted.iops_per_gib:
        raise invalid("The class has both iops and iopsPerGB. Keep one of them.")
    if wanted.iops and not limits.iops:
        raise invalid(f"The type {wanted.type} takes no iops. Remove it, or use gp3.")
    if limits.iops and not (limits.baseline_iops or wanted.iops or wanted.iops_per_gib):
        raise invalid(f"The type {wanted.type} needs iops or iopsPerGB.")
    if wanted.throughput:
        if not limits.throughput:
            raise invalid(f"The type {wanted.type} takes no throughput. Remove it, or use gp3.")
        least, most = limits.throughput
        if not least <= wanted.throughput <= most:
            raise invalid(f"throughput must be {least} to {most} MiB/s, not {wanted.throughput}.")
    if wanted.kms_key and not wanted.encrypted:
        raise invalid('kmsKeyId needs encrypted: "true".')


def _split(
    parameters: Mapping[str, str], known: tuple[str, ...], own_tags: dict[str, str]
) -> tuple[dict[str, str], dict[str, str]]:
    """The known parameters under their usual spelling, and the tags. Both come out the same in any map order."""
    spelling = {name.lower(): name for name in known}
    given: dict[str, str] = {}
    tags = {OWNER_TAG: "true", **own_tags}
    for key, value in sorted(parameters.items()):
        lower = key.lower()
        if lower in spelling:
            if given.setdefault(spelling[lower], value) != value:
                raise invalid(f"The class gives {spelling[lower]} twice, in different spellings. Keep one.")
        elif lower in _METADATA_TAGS:
            tags[_METADATA_TAGS[lower]] = value
        elif lower.startswith(_TAG_PREFIX):
            tag, equals, text = value.partition("=")
            if not tag or not equals:
                raise invalid(f"{key} must be KEY=VALUE, not {value!r}.")
            if tag.lower().startswith("aws:") or tag in (VOLUME_NAME_TAG, SNAPSHOT_NAME_TAG, OWNER_TAG):
                raise invalid(f"The tag {tag!r} in {key} is reserved. Choose another key.")
            tags[tag] = text
        elif not (_FOR_THE_SIDECAR.fullmatch(lower) or key.startswith(_FROM_THE_CLAIM)):
            raise invalid(f"There is no parameter {key!r}. Use {', '.join((*known, 'tagSpecification_N'))}.")
    _check_tags(tags)
    return given, tags


def _check_tags(tags: dict[str, str]) -> None:
    if len(tags) > 50:
        raise invalid(f"EC2 allows 50 tags, and with the driver's own there would be {len(tags)}. Remove some.")
    for key, value in tags.items():
        if len(key) > 127 or len(value) > 256:
            raise invalid(f"The tag {key[:127]!r} is too long: a key may have 127 characters, and a value 256.")


def _number(given: dict[str, str], name: str) -> int:
    if not re.fullmatch("[0-9]{1,9}", text := given.get(name, "0")):
        raise invalid(f"{name} must be a whole number, not {text!r}.")
    return int(text)


def _boolean(given: dict[str, str], name: str) -> bool:
    if (text := given.get(name, "false")).lower() not in ("true", "false"):
        raise invalid(f'{name} must be "true" or "false", not {text!r}.')
    return text.lower() == "true"
