"""The permissions that a sidecar's flags and drivers call for, and which of them its service account lacks."""

from collections.abc import Iterator, Sequence

from provisioner.diagnose.doctor.rbac import Account
from provisioner.diagnose.doctor.reports import Finding
from provisioner.diagnose.state.cluster_state import ClusterState
from provisioner.diagnose.state.kinds import RBAC
from provisioner.diagnose.state.sidecars import InstalledSidecar
from provisioner.errors import Refusal
from provisioner.kube.api import resources as api
from provisioner.sidecar import permissions
from provisioner.sidecar.permissions import Feature, Need
from provisioner.topology.presets import PRESETS
from provisioner.topology.segments import short_list
from provisioner.volumes.drivers import driver_behind, driver_of
from provisioner.volumes.parameters import PROVISIONER, secret_template

_IF_DRIVER = {Feature.TOPOLOGY: "reports topology", Feature.ATTACHING: "attaches its volumes"}


def permission_findings(state: ClusterState, sidecar: InstalledSidecar) -> list[Finding] | None:
    """None if the roles that were read cannot tell."""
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
    for need in _needs(state, sidecar, account):
        denied = [verb for verb in need.verbs if not account.may(verb, need.resource, need.namespace, need.name)]
        if not denied:
            continue
        findings.append(
            Finding(
                check="permissions",
                severity=need.severity,
                objects=[sidecar.title],
                message=f"Service account {who} {need.lacking(denied)}.",
                remedy=f"Grant that in its {'Role' if need.namespace else 'ClusterRole'}.",
            )
        )
    return findings


def _needs(state: ClusterState, sidecar: InstalledSidecar, account: Account) -> Iterator[Need]:
    """Only the driver knows what it can do. Where the cluster does not show that, lacking a permission is a warning."""
    driver_has = {
        Feature.TOPOLOGY: _has_topology(state, sidecar.drivers),
        Feature.ATTACHING: _attaches(state, sidecar.drivers),
        Feature.SNAPSHOTS: _uses_snapshots(state, sidecar, account),
        Feature.ATTRIBUTE_CLASSES: any(one.driver_name in sidecar.drivers for one in state.attribute_classes.values()),
    }
    in_deployment = sidecar.kind == "Deployment"
    for need in permissions.needs(
        sidecar.settings, sidecar.lease_namespace, sidecar.namespace, in_deployment=in_deployment
    ):
        if need.only_for is None or driver_has[need.only_for]:
            yield need
        elif driver_has[need.only_for] is None:
            yield need._replace(cost=f"{need.cost} if its driver {_IF_DRIVER[need.only_for]}", severity="warning")
    yield from _for_secrets(state, sidecar.drivers)


def _has_topology(state: ClusterState, drivers: Sequence[str]) -> bool | None:
    """Its nodes' keys, a preset or its PVs' affinity show it. None if nothing does."""
    entries = [entry for node in state.csi_nodes.values() for entry in node.spec.drivers or ()]
    with_keys = {entry.name for entry in entries if entry.topology_keys}
    without_keys = {entry.name for entry in entries} - with_keys
    if drivers and without_keys.issuperset(drivers):
        return False
    with_affinity = {driver_behind(volume) for volume in state.volumes.values() if volume.spec.node_affinity}
    return True if drivers and {*with_keys, *with_affinity, *PRESETS}.issuperset(drivers) else None


def _attaches(state: ClusterState, drivers: Sequence[str]) -> bool | None:
    """None unless all the drivers that the sidecar may be running agree."""
    answers = {name not in state.drivers or state.drivers[name].spec.attach_required for name in drivers}
    return answers.pop() if len(answers) == 1 else None


def _uses_snapshots(state: ClusterState, sidecar: InstalledSidecar, account: Account) -> bool:
    """A chart that has no snapshotter, no snapshot and no permission for them has left the feature out."""
    containers = sidecar.workload.spec.template.spec.containers
    return (
        any("snapshotter" in container.image for container in containers)
        or any(content.spec.driver in sidecar.drivers for content in state.tables["VolumeSnapshotContent"].values())
        or any(account.may("get", resource) for resource in (api.SNAPSHOTS, api.SNAPSHOT_CONTENTS))
    )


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
            yield Need(api.SECRETS, ("get",), cost, "problem" if len(drivers) == 1 else "warning", namespace, name)
