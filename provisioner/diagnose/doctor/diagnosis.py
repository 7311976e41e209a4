"""Runs all of doctor's checks on a cluster's state, and sums them up."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from provisioner.diagnose import remedies
from provisioner.diagnose.doctor import keys
from provisioner.diagnose.doctor.affinity import AffinityAudit
from provisioner.diagnose.doctor.classes import class_findings
from provisioner.diagnose.doctor.journal import journal_findings
from provisioner.diagnose.doctor.leaks import check_driver_disks, check_ebs_disks
from provisioner.diagnose.doctor.reports import CHECKS, Diagnosis, DriverReport, Finding
from provisioner.diagnose.doctor.shared_disks import shared_disk_findings
from provisioner.diagnose.doctor.stuck import stuck_findings
from provisioner.diagnose.doctor.swap import check_swap
from provisioner.diagnose.doctor.volumes import why_unusable
from provisioner.diagnose.scheduler.cluster import Cluster
from provisioner.diagnose.state.cluster_state import ClusterState, key_of
from provisioner.diagnose.state.disks import DriverDisks, EbsDisks
from provisioner.diagnose.state.kinds import WORKLOADS
from provisioner.diagnose.state.sidecars import InstalledSidecar, ParseFlags, known_drivers
from provisioner.diagnose.wording import counted
from provisioner.volumes.drivers import driver_behind
from provisioner.volumes.repairs import repair_of

_NOTHING_CHECKED = (
    "Nothing was checked: there is no csi-provisioner container and no Node to go by. "
    "If an operator creates the sidecar, run doctor on the cluster."
)


def sidecars_to_check(state: ClusterState, installed: Sequence[InstalledSidecar]) -> list[InstalledSidecar]:
    """Those in the files, if there are any, and otherwise all in the cluster."""
    in_files = [sidecar for sidecar in installed if (sidecar.kind, key_of(sidecar.workload)) in state.from_files]
    return in_files or list(installed)


def diagnose(
    cluster: Cluster,
    sidecars: Sequence[InstalledSidecar],
    *,
    parse: ParseFlags,
    cluster_for: Callable[[str], Cluster],
    driver_disks: DriverDisks | None,
    ebs_disks: EbsDisks | None,
) -> Diagnosis:
    """`sidecars` are those to check for a swap. `cluster_for` gives the cluster as a driver's sidecar sees it."""
    state = cluster.state
    if driver_disks and len(sidecars) == 1 and not sidecars[0].identified:
        sidecars = [replace(sidecars[0], drivers=(driver_disks.driver,))]  # The socket tells which driver it runs.
    findings: list[Finding] = []
    sidecar_reports = []
    for sidecar in sidecars:
        report, of_sidecar = check_swap(state, sidecar, parse)
        sidecar_reports.append(report)
        findings += of_sidecar
    drivers = {*known_drivers(state), *([driver_disks.driver] if driver_disks else [])}
    driver_reports, of_storage = _audit(state, drivers, cluster_for)
    findings += of_storage
    findings += stuck_findings(cluster, of_storage)
    findings += journal_findings(state)
    disk_checks = [check_driver_disks(state, driver_disks)] if driver_disks else []
    disk_checks += [check_ebs_disks(state, ebs_disks)] if ebs_disks else []
    disk_reports = [report for report, _ in disk_checks if report]
    findings += [finding for _, of_disks in disk_checks for finding in of_disks]

    _note_gaps(state, sidecars)
    checked_something = bool(sidecars or state.nodes or findings or disk_reports)
    findings = sorted(_merged(findings), key=lambda finding: (list(CHECKS).index(finding.check), finding.severity))
    checked_whole = all(report.permissions_ok is not None for report in sidecar_reports) and not (
        state.has_gaps or state.unread
    )
    return Diagnosis(
        ok=checked_something and all(finding.severity != "problem" for finding in findings),
        confirmed=bool(sidecars) and checked_whole and not findings,
        summary=_summary(findings, sidecars) if checked_something else _NOTHING_CHECKED,
        sidecars=sidecar_reports,
        drivers=driver_reports,
        disks=disk_reports,
        findings=findings,
    )


def _audit(
    state: ClusterState, drivers: set[str], cluster_for: Callable[[str], Cluster]
) -> tuple[list[DriverReport], list[Finding]]:
    """The empty driver name stands for classes and PVs that no CSI driver serves."""
    volumes_of = defaultdict(list)
    for _, volume in sorted(state.volumes.items()):
        if not repair_of(volume):  # Its affinity and its twin are not what they seem, and `stuck` names the command.
            volumes_of[driver_behind(volume)].append(volume)
    reports = []
    findings: list[Finding] = []
    for driver in sorted({"", *drivers, *volumes_of}):
        cluster = cluster_for(driver)
        report = keys.driver_report(cluster, driver) if driver in drivers else None
        if report:
            reports.append(report)
            findings += keys.driver_findings(cluster, report)
        findings += class_findings(cluster, driver)
        affinity = AffinityAudit(cluster, driver, report)
        for volume in volumes_of[driver]:
            unusable = why_unusable(cluster, volume, driver)
            findings += [unusable] if unusable else affinity.findings(volume)
        findings += shared_disk_findings(driver, volumes_of[driver])
    return reports, findings


def _note_gaps(state: ClusterState, sidecars: Sequence[InstalledSidecar]) -> None:
    if not sidecars and not state.unread.intersection(WORKLOADS):
        state.note("No workload with a csi-provisioner container was found, so no swap is checked.")
    if not state.nodes and "Node" not in state.unread:
        state.note("There is no Node to go by, so classes and PVs are not matched against nodes.")


def _merged(findings: Iterable[Finding]) -> list[Finding]:
    """Objects of which the same is said share one finding."""
    alike: dict[tuple[str, str, str], list[Finding]] = defaultdict(list)
    for finding in findings:
        alike[finding.check, finding.severity, finding.message].append(finding)
    merged = []
    for group in alike.values():
        # The remedy that is shown must be safe for all, so it is one that sets Retain, if any does.
        shown = max(group, key=lambda finding: remedies.has_retain_step(finding.remedy))
        if any(finding.remedy != shown.remedy for finding in group):
            shown.remedy = f"For {', '.join(shown.objects)}, and likewise for the others: {shown.remedy}"
        shown.objects = list(dict.fromkeys(name for finding in group for name in finding.objects))
        merged.append(shown)
    return merged


def _summary(findings: Sequence[Finding], sidecars: Sequence[InstalledSidecar]) -> str:
    problems = sum(finding.severity == "problem" for finding in findings)
    warnings = len(findings) - problems
    summary = f"{counted(problems, 'problem')} found" if problems else "No problem found"
    summary += f", and {counted(warnings, 'warning')}." if warnings else "."
    return summary if sidecars else f"{summary} No sidecar was checked."
