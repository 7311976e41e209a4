"""The answer of volumes. Its JSON is documented, so a field's name and meaning never change."""

from datetime import datetime
from typing import Literal

from provisioner.diagnose.reports import Report

State = Literal["in-use", "unmounted", "released", "available", "unknown"]


class VolumeRow(Report, kw_only=True):
    name: str
    state: State
    bytes: int
    claim: str
    storage_class: str
    zones: list[str]
    reclaim_policy: str
    driver: str
    created: datetime | None
    pods: list[str]
    unfinished: str  # The command that finishes a move, rebind or conversion of this PV.


class Total(Report, kw_only=True):
    volumes: int
    bytes: int


class Inventory(Report, kw_only=True):
    ok: bool
    volumes: list[VolumeRow]
    totals: dict[str, Total]  # By state, and for "all".
