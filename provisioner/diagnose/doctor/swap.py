"""Whether this sidecar could take the place of the one in a driver's workload."""

from collections.abc import Iterator, Sequence

from provisioner.diagnose.doctor.permissions import permission_findings
from provisioner.diagnose.doctor.reports import Finding, SidecarReport
from provisioner.diagnose.doctor.requirements import container_findings
from provisioner.diagnose.doctor.versions import version_findings
from provisioner.diagnose.state.cluster_state import ClusterState
from provisioner.diagnose.state.sidecars import InstalledSidecar, ParseFlags
from provisioner.errors import UsageError
from provisioner.topology.policy import check_policy


def check_swap(
    state: ClusterState, sidecar: InstalledSidecar, parse: ParseFlags
) -> tuple[SidecarReport, list[Finding]]:
    if sidecar.arguments.unknown:
        unknown = " ".join(sidecar.arguments.unknown)
        state.note_gap(f"These arguments of {sidecar.title} are known only in its pod, and not checked: {unknown}")
    of_arguments = [
        *_refused_arguments(sidecar),
        *_missing_variables(sidecar),
        *_replicas_without_election(sidecar),
        *version_findings(state, sidecar, parse),
    ]
    of_container = list(container_findings(state, sidecar))
    of_permissions = permission_findings(state, sidecar)
    report = SidecarReport(
        object=sidecar.title,
        container=sidecar.container.name,
        service_account=f"{sidecar.namespace}/{sidecar.service_account}",
        args=list(sidecar.arguments.known),
        args_ok=_has_no_problem(of_arguments),
        container_ok=_has_no_problem(of_container),
        permissions_ok=None if of_permissions is None else _has_no_problem(of_permissions),
    )
    return report, [*of_arguments, *of_container, *(of_permissions or ())]


def _has_no_problem(findings: Sequence[Finding]) -> bool:
    return all(finding.severity != "problem" for finding in findings)


def _refused_arguments(sidecar: InstalledSidecar) -> Iterator[Finding]:
    errors = list(sidecar.errors)
    if len(sidecar.drivers) == 1:
        try:
            check_policy(sidecar.settings.policy, sidecar.drivers[0])
        except UsageError as error:
            errors.append(str(error))
    for message in errors:
        yield Finding(check="arguments", objects=[sidecar.title], message=message)


def _missing_variables(sidecar: InstalledSidecar) -> Iterator[Finding]:
    if sidecar.container.env_from:
        return
    settings = sidecar.settings
    given = {variable.name for variable in sidecar.container.env}
    needed = []
    if settings.node_deployment:
        needed.append(("NODE_NAME", "--node-deployment", "spec.nodeName"))
    if settings.enable_capacity and "POD_NAMESPACE" not in given:
        needed.append(("NAMESPACE", "--enable-capacity", "metadata.namespace"))
    if settings.enable_capacity and settings.capacity_ownerref_level >= 0:
        needed.append(("POD_NAME", "--enable-capacity", "metadata.name"))
    for variable, flag, field in needed:
        if variable not in given:
            yield Finding(
                check="arguments",
                objects=[sidecar.title],
                message=f"{flag} needs the variable {variable}.",
                remedy=f"Set it from the pod's {field}, with a fieldRef.",
            )


def _replicas_without_election(sidecar: InstalledSidecar) -> Iterator[Finding]:
    replicas = sidecar.workload.spec.replicas
    if sidecar.kind != "DaemonSet" and replicas > 1 and not sidecar.settings.leader_election:
        yield Finding(
            check="arguments",
            severity="warning",
            objects=[sidecar.title],
            message=f"Its {replicas} replicas would all work on the same claims at once.",
            remedy="Add --leader-election.",
        )
