"""The answer of doctor. Its JSON is documented, so a field's name and meaning never change."""

# msgspec gives each object its own copy of an empty default.
# ruff: noqa: RUF012

from typing import Literal

from msgspec import field

from provisioner.diagnose.reports import Report
from provisioner.kube.api.types import Volume

Severity = Literal["problem", "warning"]

# Each value of a finding's `check`, with its heading, in the order in which they are shown.
CHECKS = {
    "arguments": "Arguments",
    "version": "Defaults that have changed",
    "container": "Limits, probes and command",
    "permissions": "Permissions",
    "stuck": "Stuck claims, PVs and pods",
    "unsettled": "Objects that are not at their desired state",
    "translation": "Nodes in the way of translation",
    "nodes": "Nodes",
    "class": "Classes",
    "volume-driver": "PVs without their driver",
    "volume-unreachable": "PVs that match no node",
    "volume-outlived-node": "PVs that outlived their node",
    "volume-no-affinity": "PVs without node affinity",
    "volume-no-guard": "PVs that will admit a node without their driver",
    "volume-stale-key": "PVs with a key that their driver has dropped",
    "volume-shared-disk": "PVs that share a disk",
    "volume-vendor-key": "PVs with a vendor's topology key",
    "journal": "Journal",
    "disk": "Disks without a PV",
}


class Finding(Report, kw_only=True):
    check: str
    severity: Severity = "problem"
    objects: list[str]
    message: str
    remedy: str = field(default="", name="wayOut")


def about_volume(check: str, severity: Severity, volume: Volume, message: str, remedy: str) -> Finding:
    return Finding(
        check=check, severity=severity, objects=[f"pv/{volume.metadata.name}"], message=message, remedy=remedy
    )


class ValueReport(Report, kw_only=True):
    value: str
    nodes: int
    written_as: list[str] = []
    node_selector: str = ""
    objection: str = ""
    nodes_in_the_way: list[str] = []
    flag: str = ""


class KeyReport(Report, kw_only=True):
    key: str
    label: str
    suggested_label: str
    values: list[ValueReport]


class DriverReport(Report, kw_only=True):
    name: str
    nodes: int
    nodes_without_driver: list[str]
    keys: list[KeyReport]


class SidecarReport(Report, kw_only=True):
    object: str
    container: str
    service_account: str
    args: list[str]
    args_ok: bool
    container_ok: bool
    permissions_ok: bool | None


class DiskReport(Report, kw_only=True):
    driver: str
    checked: int
    without_pv: int


class Diagnosis(Report, kw_only=True):
    ok: bool
    confirmed: bool
    summary: str
    sidecars: list[SidecarReport]
    drivers: list[DriverReport]
    disks: list[DiskReport]
    findings: list[Finding]
