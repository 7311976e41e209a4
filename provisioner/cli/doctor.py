"""`csi-provisioner doctor`: a preflight for a swap, and an audit of the cluster's topology."""

import argparse
import asyncio
import logging
from collections.abc import Sequence

from provisioner.cli import common, flags
from provisioner.cli.parser import Parser
from provisioner.diagnose.doctor import audit, keys, swap
from provisioner.diagnose.doctor.render import HEADINGS, show_diagnosis
from provisioner.diagnose.doctor.reports import Diagnosis, DriverReport, Finding, SidecarReport
from provisioner.diagnose.snapshot.kinds import RBAC, WORKLOADS, Wanted
from provisioner.diagnose.snapshot.snapshot import Snapshot
from provisioner.diagnose.wording import counted
from provisioner.errors import UsageError
from provisioner.sidecar.journal.format import JOURNAL_LABEL
from provisioner.sidecar.settings import Settings
from provisioner.topology.policy import check_policy

_SPELLINGS = {"Deployment": ("deploy",), "StatefulSet": ("sts",), "DaemonSet": ("ds",)}
_AUDITED = ("Node", "CSINode", "StorageClass", "PersistentVolume", "PersistentVolumeClaim", "CSIDriver")


def build_parser() -> Parser:
    parser = common.parser_for(
        "doctor", "[deployment/NAME]", "Check a driver's Deployment for a swap, and audit topology. Changes nothing."
    )
    parser.add_argument("object", nargs="*", metavar="deployment/NAME", help="Without it, every sidecar that is found.")
    parser.add_argument("--csi-address", metavar="SOCKET", help="The driver's socket: lists disks that have no PV.")
    return parser


def main(argv: list[str]) -> int:
    args = common.parse(build_parser(), argv)
    words = ["deployment", *args.object] if len(args.object) == 1 and "/" not in args.object[0] else args.object
    usage = "Give deployment/NAME, statefulset/NAME or daemonset/NAME."
    target = common.object_named(words, _SPELLINGS, usage) if words else None
    driver, disks = _disks(args.csi_address) if args.csi_address else ("", None)
    workloads = [Wanted(target[0], True, name=target[1])] if target else [Wanted(kind) for kind in WORKLOADS]
    others = [Wanted(kind) for kind in (*_AUDITED, "VolumeAttributesClass", *RBAC)]
    snapshot = common.read_snapshot(
        args, [*workloads, *others, Wanted("Lease", query={"labelSelector": JOURNAL_LABEL})]
    )
    report = _diagnose(snapshot, args, _sidecars(snapshot, args, target), driver, disks)
    return common.answer(args, report, snapshot.notes, show_diagnosis)


def _disks(address: str) -> tuple[str, list[str] | None]:
    from provisioner.diagnose.snapshot.disks import list_disks  # gRPC is slow to import.

    logging.getLogger("provisioner.csi").setLevel(logging.ERROR)
    return asyncio.run(list_disks(address))


def _sidecars(snapshot: Snapshot, args: argparse.Namespace, target: tuple[str, str] | None) -> list[swap.Installed]:
    """The one that was named; else those in the files; else all in the cluster."""
    if target:
        if found := swap.sidecar_in(target[0], common.find(snapshot, args, *target)):
            return [found]
        raise UsageError(
            f"The {target[0]} {target[1]} has no container whose image or name is csi-provisioner or "
            "external-provisioner. Name the driver's controller."
        )
    every = {
        (kind, key): found
        for kind in WORKLOADS
        for key, workload in sorted(snapshot.tables[kind].items())
        if (found := swap.sidecar_in(kind, workload))
    }
    return [found for place, found in every.items() if place in snapshot.from_files] or list(every.values())


def _diagnose(
    snapshot: Snapshot, args: argparse.Namespace, sidecars: list[swap.Installed], asked: str, disks: list[str] | None
) -> Diagnosis:
    """`asked` is the driver at --csi-address. A driver is judged with its sidecar's flags, and then with ours."""
    known = sorted({*keys.known_drivers(snapshot), asked} - {""})
    findings: list[Finding] = []
    reports, settings = [], flags.parse(args.sidecar)
    own_settings: dict[str, Settings] = {}
    for sidecar in sidecars:
        drivers = [asked] if asked and len(sidecars) == 1 else swap.drivers_of(sidecar, known)
        report, parsed = _check_sidecar(snapshot, sidecar, drivers, args.sidecar, findings)
        reports.append(report)
        if len(sidecars) == 1 or len(drivers) == 1:
            own_settings |= dict.fromkeys(drivers, parsed)
    cluster = common.cluster_of(snapshot, settings)
    by_driver: dict[str, DriverReport] = {}
    for driver in ("", *known):
        seen = common.cluster_of(snapshot, own_settings[driver]) if driver in own_settings else cluster
        if driver:
            by_driver[driver] = keys.driver_report(seen, driver)
            findings += keys.driver_findings(seen, by_driver[driver])
        findings += audit.class_findings(seen, driver)
        findings += audit.volume_findings(seen, by_driver.get(driver), known)
    findings += audit.journal_findings(snapshot)
    if disks is not None:
        findings += audit.disk_findings(snapshot, asked, disks)
    elif asked:
        snapshot.note(f"The driver {asked} lacks the capability LIST_VOLUMES, so disks without a PV are not found.")
    if not sidecars and not snapshot.unread.intersection(WORKLOADS):
        snapshot.note("No workload with a csi-provisioner container was found, so no swap is checked.")
    if not snapshot.nodes and "Node" not in snapshot.unread:
        snapshot.note("There is no Node to go by, so classes and PVs are not matched against nodes.")
    findings = sorted(audit.merged(findings), key=lambda one: (list(HEADINGS).index(one.check), one.severity))
    problems = sum(finding.severity == "problem" for finding in findings)
    summary = f"{counted(problems, 'problem')} found" if problems else "No problem found"
    summary += f", and {counted(len(findings) - problems, 'warning')}." if len(findings) > problems else "."
    return Diagnosis(
        ok=not problems, summary=summary, sidecars=reports, drivers=[*by_driver.values()], findings=findings
    )


def _check_sidecar(
    snapshot: Snapshot, sidecar: swap.Installed, drivers: list[str], ours: Sequence[str], findings: list[Finding]
) -> tuple[SidecarReport, Settings]:
    given, unknown = swap.arguments(sidecar)
    if swap.runs_in_shell(sidecar):
        given, unknown = [], [*given, *unknown]
    if unknown:
        snapshot.note(
            f"These arguments of {sidecar.title} are known only in its pod, and not checked: {' '.join(unknown)}"
        )
    settings, errors = _parsed(given, ours)
    if len(drivers) == 1:
        try:
            check_policy(settings.policy, drivers[0])
        except UsageError as error:
            errors.append(str(error))
    uses = swap.Uses(
        topology=settings.gates["Topology"],
        leader_election=settings.leader_election,
        lease_namespace=settings.leader_election_namespace,
        capacity=settings.enable_capacity,
        owner_level=settings.capacity_ownerref_level,
        per_node=settings.node_deployment,
        cross_namespace=settings.gates["CrossNamespaceVolumeDataSource"],
    )
    faults = [Finding(check="arguments", objects=[sidecar.title], message=error) for error in errors]
    faults += swap.environment_findings(sidecar, uses)
    lacking = swap.permission_findings(snapshot, sidecar, uses, drivers)
    findings += [*faults, *swap.user_findings(sidecar), *(lacking or ())]
    report = SidecarReport(
        object=sidecar.title,
        container=sidecar.container.name,
        service_account=f"{sidecar.namespace}/{sidecar.account}",
        args=given,
        args_ok=all(one.severity != "problem" for one in faults),
        permissions_ok=None if lacking is None else all(one.severity != "problem" for one in lacking),
    )
    return report, settings


def _parsed(given: Sequence[str], ours: Sequence[str]) -> tuple[Settings, list[str]]:
    """The sidecar stops at its first bad argument. Here each is named, and the others still count."""
    try:
        return flags.parse([*given, *ours]), []
    except UsageError as error:
        first = str(error)
    clauses: list[list[str]] = []
    for word in given:
        if (word.startswith("-") and not word[1:].isdecimal()) or not clauses:
            clauses.append([])
        clauses[-1].append(word)
    kept, errors = list[str](), []
    for clause in clauses:
        try:
            flags.parse([*kept, *clause, *ours])
            kept += clause
        except UsageError as error:
            errors.append(str(error))
    return flags.parse([*kept, *ours]), errors or [first]
