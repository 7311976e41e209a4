"""Chooses the driver, runs the comparison, and sums it up."""

from collections.abc import Mapping, Sequence

from provisioner.diagnose.compare.reports import Comparison, StartAction, VolumeGroup
from provisioner.diagnose.compare.start import steps_at_start
from provisioner.diagnose.compare.volumes import ComparedVolumes, compare_volumes
from provisioner.diagnose.doctor.journal import journal_findings
from provisioner.diagnose.scheduler.cluster import Cluster
from provisioner.diagnose.scheduler.forecast.sidecar_model import CAPABILITIES
from provisioner.diagnose.state.cluster_state import ClusterState
from provisioner.diagnose.state.sidecars import InstalledSidecar, known_drivers
from provisioner.diagnose.wording import counted
from provisioner.errors import UsageError
from provisioner.kube.api.types import PROVISIONED_BY
from provisioner.sidecar.settings import Settings, request_options
from provisioner.topology.policy import check_policy
from provisioner.topology.segments import short_list
from provisioner.volumes.drivers import driver_behind

_INDISPENSABLE = ("PersistentVolume", "PersistentVolumeClaim", "StorageClass")


def only_sidecar(installed: Sequence[InstalledSidecar]) -> InstalledSidecar:
    if len(installed) == 1:
        return installed[0]
    found = short_list(f"-n {sidecar.namespace} {sidecar.title}" for sidecar in installed)
    raise UsageError(
        "Name the driver's workload, as in `-n NAMESPACE deployment/NAME`, or give --driver=NAME with the sidecar's "
        f"flags. {f'These have a sidecar: {found}.' if found else 'No sidecar was found.'}"
    )


def driver_of_sidecar(state: ClusterState, sidecar: InstalledSidecar) -> str:
    """Among several candidates, only one that has provisioned PVs is worth comparing."""
    candidates = list(sidecar.drivers)
    if len(candidates) > 1:
        provisioned = (volume for volume in state.volumes.values() if PROVISIONED_BY in volume.metadata.annotations)
        with_volumes = set(map(driver_behind, provisioned))
        candidates = [driver for driver in candidates if driver in with_volumes] or candidates
    if len(candidates) != 1:
        choice = f" It may be {short_list(candidates, joint=' or ')}." if candidates else ""
        raise UsageError(f"Nothing shows which driver {sidecar.title} runs.{choice} Give --driver=NAME.")
    return candidates[0]


def compare(
    cluster: Cluster, driver: str, sidecar: InstalledSidecar | None, flags: Sequence[str], settings: Settings
) -> Comparison:
    """`settings` are what `flags` mean, and `cluster` judges with them. Raises UsageError."""
    state = cluster.state
    _check_input(state, driver, sidecar)
    check_policy(settings.policy, driver)
    options = request_options(settings, driver, CAPABILITIES)
    outcome = compare_volumes(state, options, settings.policy, cluster.sidecar.index(driver))
    steps = steps_at_start(cluster, driver)
    at_start = [step.action for step in steps if not step.held_back]
    _note_blind_spots(cluster, driver, settings, outcome)
    ok = all(difference.intended for difference in outcome.differences)
    deletes = any(action.action == "delete" for action in at_start)
    return Comparison(
        ok=ok,
        confirmed=ok and bool(outcome.compared) and not deletes and not state.has_gaps,
        summary=_summary(outcome, at_start),
        driver=driver,
        sidecar=sidecar.title if sidecar else "",
        flags=list(flags),
        compared=len(outcome.compared),
        differences=outcome.differences,
        drift=_groups(outcome.drift),
        not_compared=_groups(outcome.not_compared),
        at_start=at_start,
        held_back=[step.action for step in steps if step.held_back],
    )


def _check_input(state: ClusterState, driver: str, sidecar: InstalledSidecar | None) -> None:
    if state.unread.intersection(_INDISPENSABLE):
        raise UsageError(f"compare must list all PVs, claims and classes. {' '.join(state.notes)}")
    drivers = sorted({*known_drivers(state), *map(driver_behind, state.volumes.values())} - {""})
    if driver not in drivers:
        others = f"The drivers are {short_list(drivers)}." if drivers else "Check the cluster or the files."
        raise UsageError(f"No class, PV or node names the driver {driver[:200]!r}. {others}")
    if sidecar and sidecar.errors:
        raise UsageError(
            f"This sidecar would not start with the arguments of {sidecar.title}. {sidecar.errors[0]} "
            "Correct them, or give --driver with the flags that you mean to use."
        )
    if sidecar and sidecar.arguments.unknown:
        unknown = " ".join(sidecar.arguments.unknown)
        state.note_gap(f"These arguments of {sidecar.title} are known only in its pod. Give them as flags: {unknown}")


def _note_blind_spots(cluster: Cluster, driver: str, settings: Settings, outcome: ComparedVolumes) -> None:
    state = cluster.state
    unplaced = sum(volume.spec.node_affinity is None for volume in outcome.compared)
    if unplaced and settings.gates["Topology"] and cluster.sidecar.index(driver).key_sets():
        state.note_gap(
            f"The driver's nodes have topology keys, but there is no node affinity on {counted(unplaced, 'PV')}. If "
            "the old sidecar ran with the gate Topology off, as it did by default before v5, ours would add some."
        )
    if not state.knows("CSINode") and len(outcome.compared) > unplaced:
        state.note_gap("Without Nodes and CSINodes, it is not known which PVs would be translated.")
    if any(journal_findings(state)):
        state.note("A journal has open entries, which its sidecar would finish too. `doctor` lists them.")


def _groups(volumes_by_reason: Mapping[str, list[str]]) -> list[VolumeGroup]:
    groups = [VolumeGroup(reason=reason, volumes=volumes) for reason, volumes in volumes_by_reason.items()]
    return sorted(groups, key=lambda group: (-len(group.volumes), group.reason))


def _summary(outcome: ComparedVolumes, at_start: Sequence[StartAction]) -> str:
    differing = {difference.volume for difference in outcome.differences if not difference.intended}
    deleted = sum(step.action == "delete" for step in at_start)
    deletions = f"{counted(deleted, 'volume') if deleted else 'nothing'} would be deleted"
    if not outcome.compared:
        return f"No volume could be compared, and {deletions}."
    verdict = f"{len(differing):,} with an unintended difference" if differing else "no unintended difference"
    summary = f"{counted(len(outcome.compared), 'volume')} compared, {verdict}, and {deletions}."
    if skipped := sum(map(len, outcome.not_compared.values())):
        summary += f" {skipped:,} could not be compared."
    return summary
