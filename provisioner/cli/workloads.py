"""The operand of doctor and compare: the workload that runs a sidecar."""

import argparse
from collections.abc import Sequence
from typing import NamedTuple

from provisioner.cli import common
from provisioner.diagnose.state.cluster_state import ClusterState
from provisioner.diagnose.state.kinds import WORKLOADS, Wanted
from provisioner.diagnose.state.sidecars import InstalledSidecar
from provisioner.errors import UsageError

_SPELLINGS = {"Deployment": ("deploy",), "StatefulSet": ("sts",), "DaemonSet": ("ds",)}


class WorkloadName(NamedTuple):
    kind: str
    name: str


def workload_named(words: Sequence[str]) -> WorkloadName | None:
    """A bare name means a Deployment."""
    if not words:
        return None
    if len(words) == 1 and "/" not in words[0]:
        words = ["deployment", *words]
    usage = "Give deployment/NAME, statefulset/NAME or daemonset/NAME."
    return WorkloadName(*common.object_named(words, _SPELLINGS, usage))


def wanted_workloads(target: WorkloadName | None) -> list[Wanted]:
    """All are read even if one is named, since each driver is judged with the flags of its own sidecar."""
    return [Wanted(kind, name=target.name if target and target.kind == kind else "") for kind in WORKLOADS]


def sidecar_named(
    state: ClusterState, args: argparse.Namespace, sidecars: Sequence[InstalledSidecar], target: WorkloadName
) -> InstalledSidecar:
    workload = common.find(state, args, target.kind, target.name)
    for sidecar in sidecars:
        if sidecar.workload is workload:
            return sidecar
    raise UsageError(
        f"The {target.kind} {target.name} has no container whose image or name is csi-provisioner or "
        "external-provisioner. Name the driver's controller."
    )
