"""The answer of compare. Its JSON is documented, so a field's name and meaning never change."""

from typing import Literal

from provisioner.diagnose.reports import Report

ActionKind = Literal["create", "delete", "addFinalizer", "removeFinalizer"]


class VolumeDifference(Report, kw_only=True):
    volume: str
    field: str
    theirs: object
    ours: object
    intended: bool
    reason: str  # For an intended one, why and how to turn it off. For others, what it does or what to check.


class VolumeGroup(Report, kw_only=True):
    reason: str
    volumes: list[str]


class StartAction(Report, kw_only=True):
    action: ActionKind
    object: str
    detail: str


class Comparison(Report, kw_only=True):
    ok: bool
    confirmed: bool
    summary: str
    driver: str
    sidecar: str  # The workload whose flags were used, if any.
    flags: list[str]
    compared: int
    differences: list[VolumeDifference]
    drift: list[VolumeGroup]
    not_compared: list[VolumeGroup]
    at_start: list[StartAction]
    held_back: list[StartAction]  # What is due, but would not be done yet.
