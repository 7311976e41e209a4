"""The permissions that a sidecar's flags and drivers call for, and which of them its service account lacks."""

from collections.abc import Iterator, Sequence

from provisioner.diagnose.doctor.rbac import Account
from provisioner.diagnose.doctor.reports import Finding, Severity
from provisioner.diagnose.state.cluster_state import ClusterState
from provisioner.diagnose.state.kinds import RBAC
from provisioner.diagnose.state.sidecars import InstalledSidecar
from provisioner.errors import Refusal
from provisioner.kube.api import resources as api
from provisioner.sidecar import permissions
from provisioner.sidecar.permissions import Need
from provisioner.topology.presets import PRESETS
from provisioner.topology.segments import short_list
from provisioner.volumes.drivers import driver_of
from provisioner.volumes.parameters import PROVISIONER, secret_template


def permission_findings(state: ClusterState, sidecar: InstalledSidecar) -> list[Finding] | None:
    """None if the snapshot cannot tell."""
    if state.unread.intersection(RBAC):
        return None
    account = Account(state, sidecar.namespace, sidecar.service_account)
    who = f"{sidecar.namespace}/{sidecar.service_account}"
    if not state.live and (account.missing_roles or not any(state.tables[kind] for kind in RBAC)):
        lacking = short_list(account.missing_roles) or "roles and bindings"
        state.note(f"The files lack {lacking}, so the permissions of {who} are not checked. Give --kubeconfig.")
        return None
    if not account.bound:
        message = f"No RoleBinding or ClusterRoleBinding names the service account {who}, so it may do nothing."
        remedy = "Bind the provisioner's roles to it. If the files leave their namespace out, give -n."
        return [Finding(check="permissions", objects=[sidecar.title], message=message, remedy=remedy)]
    findings = []
    for need in _needs(state, sidecar):
        denied = [verb for verb in need.verbs if not account.may(verb, need.resource, need.namespace, need.name)]
        if not denied:
            continue
        where = f" in namespace {need.namespace}" if need.namespace else ""
        findings.append(
            Finding(
                check="permissions",
                severity=need.severity,
                objects=[sidecar.title],
                message=f"Service account {who} may not {', '.join(denied)} {need.resource.qualified}{where}, "
                f"so {need.cost}.",
                remedy=f"Grant that in its {'Role' if need.namespace else 'ClusterRole'}.",
            )
        )
    return findings


def _needs(state: ClusterState, sidecar: InstalledSidecar) -> Iterator[Need]:
    yield from permissions.ALWAYS
    yield from _for_topology(state, sidecar)
    yield from _for_attachments(state, sidecar.drivers)
    yield from permissions.for_leases(sidecar.settings, sidecar.lease_namespace)
    yield from permissions.for_capacity(sidecar.settings, sidecar.namespace, in_deployment=sidecar.kind == "Deployment")
    yield from permissions.for_sources(sidecar.settings)
    if any(found.driver_name in sidecar.drivers for found in state.attribute_classes.values()):
        yield permissions.FOR_ATTRIBUTES
    yield from _for_secrets(state, sidecar.drivers)


def _severity(needing: int, drivers: Sequence[str]) -> Severity:
    """It is a problem only if every driver that the sidecar may be running is known to need the permission."""
    return "problem" if drivers and needing == len(drivers) else "warning"


def _for_topology(state: ClusterState, sidecar: InstalledSidecar) -> Iterator[Need]:
    """Only the driver knows whether it has topology. Its nodes' keys, a preset or its PVs' affinity show that."""
    if not sidecar.settings.gates["Topology"] or sidecar.settings.node_deployment:
        return
    entries = [entry for node in state.csi_nodes.values() for entry in node.spec.drivers or ()]
    with_keys = {entry.name for entry in entries if entry.topology_keys}
    without_keys = {entry.name for entry in entries} - with_keys
    if sidecar.drivers and without_keys.issuperset(sidecar.drivers):
        return
    with_affinity = {pv.spec.csi.driver for pv in state.volumes.values() if pv.spec.csi and pv.spec.node_affinity}
    with_topology = {*with_keys, *with_affinity, *PRESETS}.intersection(sidecar.drivers)
    severity = _severity(len(with_topology), sidecar.drivers)
    cost = "it makes no volume" if severity == "problem" else "it makes no volume if its driver reports topology"
    for need in permissions.FOR_TOPOLOGY:
        yield need._replace(cost=cost, severity=severity)


def _for_attachments(state: ClusterState, drivers: Sequence[str]) -> Iterator[Need]:
    attaching = sum(name not in state.drivers or state.drivers[name].spec.attach_required for name in drivers)
    if attaching or not drivers:
        cost = "it serves no driver that attaches its volumes"
        yield permissions.FOR_ATTACHMENTS._replace(cost=cost, severity=_severity(attaching, drivers))


def _for_secrets(state: ClusterState, drivers: Sequence[str]) -> Iterator[Need]:
    for class_name, storage_class in sorted(state.classes.items()):
        if driver_of(storage_class) not in drivers:
            continue
        try:
            secret = secret_template(storage_class, PROVISIONER)
        except Refusal:
            continue  # The audit of classes reports that.
        if secret:
            # A template can name any Secret, so the permission must not be tied to one.
            namespace = "" if "$" in secret.namespace else secret.namespace
            name = "" if "$" in secret.name else secret.name
            cost = f"claims of class {class_name} get no volume"
            yield Need(api.SECRETS, ("get",), cost, _severity(1, drivers), namespace, name)
