"""Whether this sidecar could take the place of the one in a driver's Deployment: its environment and permissions."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from provisioner.diagnose.doctor.rbac import Account
from provisioner.diagnose.doctor.reports import Finding, Severity
from provisioner.diagnose.scheduler.forecast import driver_of
from provisioner.diagnose.snapshot.kinds import RBAC
from provisioner.diagnose.snapshot.manifests import Container, Workload
from provisioner.diagnose.snapshot.snapshot import Snapshot
from provisioner.errors import Refusal
from provisioner.kube.api import resources as api
from provisioner.kube.api.resources import Resource
from provisioner.topology.segments import some
from provisioner.volumes.parameters import PROVISIONER, secret_template

_WATCH = ("list", "watch")
_REPLICA_SETS = Resource("apps/v1", "ReplicaSet", "replicasets")
_IS_SIDECAR = re.compile(r"(csi|external)-provisioner")
_REFERENCE = re.compile(r"\$\$|\$\(([^()]+)\)")
_SHELLS = ("sh", "bash", "ash", "dash")


class Uses(NamedTuple):
    """What the sidecar's arguments switch on."""

    topology: bool = True
    leader_election: bool = False
    lease_namespace: str = ""
    capacity: bool = False
    owner_level: int = 1
    per_node: bool = False
    cross_namespace: bool = False


class Need(NamedTuple):
    resource: Resource
    verbs: tuple[str, ...]
    cost: str
    severity: Severity = "problem"
    namespace: str = ""
    name: str = ""


class Installed(NamedTuple):
    """A provisioner sidecar in a workload."""

    kind: str
    workload: Workload
    container: Container

    @property
    def title(self) -> str:
        return f"{self.kind.lower()}/{self.workload.metadata.name}"

    @property
    def namespace(self) -> str:
        return self.workload.metadata.namespace

    @property
    def account(self) -> str:
        pod = self.workload.spec.template.spec
        return pod.service_account_name or pod.service_account or "default"


def sidecar_in(kind: str, workload: Workload) -> Installed | None:
    """By its image; failing that, by its name."""
    pod = workload.spec.template.spec
    containers = (*pod.containers, *pod.init_containers)
    by_image = (one for one in containers if _IS_SIDECAR.search(one.image.rpartition("/")[2]) and not _is_other(one))
    named = (one for one in containers if _IS_SIDECAR.search(one.name) and not _is_other(one))
    vague = (one for one in containers if "provisioner" in one.name and any("csi-address" in arg for arg in one.args))
    found = next(by_image, None) or next(named, None) or next(vague, None)
    return Installed(kind, workload, found) if found else None


def _is_other(container: Container) -> bool:
    """Our image also runs the subcommands and the drivers."""
    program = container.command[0].rpartition("/")[2] if container.command else ""
    subcommand = [*container.command[1:], *container.args][:1] in (["webhook"], ["label-nodes"], ["upgrade-volumes"])
    return subcommand or program.endswith("-driver")


def arguments(sidecar: Installed) -> tuple[list[str], list[str]]:
    """The arguments as the kubelet would expand them, and those whose value is known only inside the pod."""
    container = sidecar.container
    values: dict[str, str | None] = {}

    def expanded(word: str) -> str | None:
        names = [name for name in _REFERENCE.findall(word) if name]
        if any(values.get(name, None if container.env_from else "") is None for name in names):
            return None
        return _REFERENCE.sub(lambda found: "$" if found[0] == "$$" else values.get(found[1], found[0]) or "", word)

    for variable in container.env:
        field = variable.value_from and variable.value_from.get("fieldRef")
        own = isinstance(field, dict) and field.get("fieldPath") == "metadata.namespace"
        values[variable.name] = sidecar.namespace if own else None if variable.value_from else expanded(variable.value)
    known: list[str] = []
    unknown = []
    for word in (*container.command[1:], *container.args):
        if (value := expanded(word)) is not None:
            known.append(value)
        elif not word.startswith("-") and known and "=" not in known[-1]:
            unknown.append(f"{known.pop()} {word}")
        else:
            unknown.append(word)
    return known, unknown


def runs_in_shell(sidecar: Installed) -> bool:
    return bool(sidecar.container.command) and sidecar.container.command[0].rpartition("/")[2] in _SHELLS


def drivers_of(sidecar: Installed, known: Sequence[str]) -> list[str]:
    """A Deployment does not say which driver it runs. Those that it mentions are taken, or else all."""
    containers = sidecar.workload.spec.template.spec.containers
    words = " ".join(word for one in containers for word in (*one.args, *(variable.value for variable in one.env)))
    return [driver for driver in known if re.search(rf"(?<![\w.-]){re.escape(driver)}(?![\w.-])", words)] or list(known)


def environment_findings(sidecar: Installed, uses: Uses) -> Iterator[Finding]:
    container = sidecar.container
    needed = {"NODE_NAME": ("--node-deployment", "spec.nodeName")} if uses.per_node else {}
    if uses.capacity:
        needed["NAMESPACE"] = ("--enable-capacity", "metadata.namespace")
        if uses.owner_level >= 0:
            needed["POD_NAME"] = ("--enable-capacity", "metadata.name")
    given = {variable.name for variable in container.env}
    for name, (flag, field) in needed.items():
        if name not in given and not container.env_from and not (name == "NAMESPACE" and "POD_NAMESPACE" in given):
            message, way_out = f"{flag} needs the variable {name}.", f"Set it from the pod's {field}, with a fieldRef."
            yield Finding(check="arguments", objects=[sidecar.title], message=message, way_out=way_out)
    if sidecar.kind != "DaemonSet" and sidecar.workload.spec.replicas > 1 and not uses.leader_election:
        message = f"Its {sidecar.workload.spec.replicas} replicas would all work on the same claims at once."
        way_out = "Add --leader-election."
        yield Finding(check="arguments", severity="warning", objects=[sidecar.title], message=message, way_out=way_out)


def user_findings(sidecar: Installed) -> Iterator[Finding]:
    contexts = sidecar.container.security_context, sidecar.workload.spec.template.spec.security_context
    if all(context is None or context.run_as_user is None for context in contexts):
        yield Finding(
            check="user",
            severity="warning",
            objects=[sidecar.title],
            message="Neither the pod nor the sidecar names a user. The Go sidecar's image runs as root and this one "
            "does not, so it could not use the socket of a driver that runs as root.",
            way_out=f"Set securityContext.runAsUser of container {sidecar.container.name} to the driver's user, which "
            "is most often 0. That is not needed where the platform gives each pod a user.",
        )


def _needs(snapshot: Snapshot, sidecar: Installed, uses: Uses, drivers: Sequence[str]) -> Iterator[Need]:
    """Where the driver is in doubt, what only some of the candidates need is a warning."""

    def severity(needing: int) -> Severity:
        return "problem" if needing == len(drivers) else "warning"

    yield Need(api.VOLUMES, ("get", *_WATCH, "create", "patch", "delete"), "it can neither make nor delete volumes")
    yield Need(api.CLAIMS, ("get", *_WATCH, "update"), "it cannot serve claims")
    yield Need(api.CLASSES, _WATCH, "it cannot serve claims")
    yield Need(api.EVENTS, ("create", "patch"), "claims get no events", "warning")
    if uses.topology and not uses.per_node:
        entries = [entry for node in snapshot.csi_nodes.values() for entry in node.spec.drivers or ()]
        keyless = {entry.name for entry in entries} - {entry.name for entry in entries if entry.topology_keys}
        if (needing := len(set(drivers) - keyless)) or not drivers:
            for resource in (api.NODES, api.CSI_NODES):
                yield Need(resource, _WATCH, "it serves no driver with topology", severity(needing))
    attaching = sum(name not in snapshot.drivers or snapshot.drivers[name].spec.attach_required for name in drivers)
    if attaching or not drivers:
        yield Need(api.ATTACHMENTS, _WATCH, "it serves no driver that attaches its volumes", severity(attaching))
    leases = uses.lease_namespace or sidecar.namespace
    if uses.leader_election:
        yield Need(api.LEASES, ("get", "create", "update"), "it never becomes the leader", namespace=leases)
    cost = "the journal lives in memory, and a restart in the middle of a CreateVolume can leak a disk"
    yield Need(api.LEASES, ("get", "list", "create", "update"), cost, "warning", leases)
    if uses.capacity:
        cost, own = "it publishes no capacity", sidecar.namespace
        yield Need(api.CAPACITIES, (*_WATCH, "create", "update", "delete"), cost, namespace=own)
        for resource in (api.PODS, _REPLICA_SETS)[: {-1: 0, 0: 1, 1: 1}.get(uses.owner_level, 2)]:
            if resource is api.PODS or sidecar.kind == "Deployment":
                yield Need(resource, ("get",), cost, namespace=own)
    for resource in (api.SNAPSHOTS, api.SNAPSHOT_CONTENTS):
        yield Need(resource, ("get",), "it restores no snapshot", "warning")
    if any(one.driver_name in drivers for one in snapshot.attribute_classes.values()):
        yield Need(api.ATTRIBUTE_CLASSES, ("get",), "claims with a VolumeAttributesClass get no volume", "warning")
    if uses.cross_namespace:
        yield Need(api.GRANTS, ("list",), "it copies nothing from another namespace")
    for name, storage_class in sorted(snapshot.classes.items()):
        with suppress(Refusal):  # The audit of classes reports that.
            if driver_of(storage_class) in drivers and (secret := secret_template(storage_class, PROVISIONER)):
                place = ("" if "$" in part else part for part in (secret.namespace, secret.name))
                yield Need(api.SECRETS, ("get",), f"claims of class {name} get no volume", severity(1), *place)


def permission_findings(
    snapshot: Snapshot, sidecar: Installed, uses: Uses, drivers: Sequence[str]
) -> list[Finding] | None:
    """None if the snapshot cannot tell."""
    account, who = Account(snapshot, sidecar.namespace, sidecar.account), f"{sidecar.namespace}/{sidecar.account}"
    if snapshot.unread.intersection(RBAC):
        return None
    if not snapshot.live and (account.missing_roles or not any(snapshot.tables[kind] for kind in RBAC)):
        lacking = some(account.missing_roles) or "roles and bindings"
        snapshot.note(f"The files lack {lacking}, so the permissions of {who} are not checked. Give --kubeconfig.")
        return None
    if not account.bound:
        message = f"No RoleBinding or ClusterRoleBinding names the service account {who}, so it may do nothing."
        way_out = "Bind the provisioner's roles to it. If the files leave their namespace out, give -n."
        return [Finding(check="permissions", objects=[sidecar.title], message=message, way_out=way_out)]
    findings = []
    for need in _needs(snapshot, sidecar, uses, drivers):
        if lacks := [verb for verb in need.verbs if not account.may(verb, need.resource, need.namespace, need.name)]:
            where = f" in namespace {need.namespace}" if need.namespace else ""
            findings.append(
                Finding(
                    check="permissions",
                    severity=need.severity,
                    objects=[sidecar.title],
                    message=f"Service account {who} may not {', '.join(lacks)} {need.resource.qualified}{where}, "
                    f"so {need.cost}.",
                    way_out=f"Grant that in its {'Role' if need.namespace else 'ClusterRole'}.",
                )
            )
    return findings
