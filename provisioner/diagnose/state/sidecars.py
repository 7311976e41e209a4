"""Finds the provisioner sidecars in a cluster's workloads, with their drivers, flags and Lease."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from provisioner.diagnose.state.arguments import Arguments, arguments_of
from provisioner.diagnose.state.cluster_state import ClusterState, Key
from provisioner.diagnose.state.kinds import WORKLOADS
from provisioner.diagnose.state.manifests import Container, Workload
from provisioner.errors import UsageError
from provisioner.kube.api.names import lease_name
from provisioner.sidecar.settings import Settings
from provisioner.volumes.drivers import driver_of

# The sidecar's own parser. It raises UsageError.
ParseFlags = Callable[[Sequence[str]], Settings]

_SIDECAR_NAME = re.compile(r"(csi|external)-provisioner")
_POD_SUFFIXES = {"Deployment": r"-[a-z0-9]+-[a-z0-9]{5}", "StatefulSet": r"-\d+", "DaemonSet": r"-[a-z0-9]{5}"}


@dataclass(frozen=True)
class InstalledSidecar:
    """A provisioner sidecar, the Go one or ours, as its workload describes it."""

    kind: str
    workload: Workload
    container: Container
    arguments: Arguments
    flags: tuple[str, ...]  # The arguments that our parser accepts, followed by the overrides.
    settings: Settings  # What `flags` mean to this sidecar.
    errors: tuple[str, ...]  # One for each argument that it refuses.
    drivers: tuple[str, ...] = ()  # A workload need not name its driver, so this may hold several candidates.
    identified: bool = False  # Whether something in the cluster ties it to `drivers`.

    @property
    def title(self) -> str:
        return f"{self.kind.lower()}/{self.workload.metadata.name}"

    @property
    def namespace(self) -> str:
        return self.workload.metadata.namespace

    @property
    def service_account(self) -> str:
        pod = self.workload.spec.template.spec
        return pod.service_account_name or pod.service_account or "default"

    @property
    def lease_namespace(self) -> str:
        return self.settings.leader_election_namespace or self.namespace

    def lease_of(self, driver: str) -> Key | None:
        """The key of the leader's Lease in `ClusterState.leases`, or None without leader election."""
        return (self.lease_namespace, lease_name(driver)) if self.settings.leader_election else None


def find_sidecars(state: ClusterState, parse: ParseFlags, overrides: Sequence[str] = ()) -> list[InstalledSidecar]:
    """`overrides` are flags from the command line, which follow each sidecar's own and so win over them."""
    sidecars = []
    for kind in WORKLOADS:
        for _, workload in sorted(state.tables[kind].items()):
            if container := sidecar_container(workload):
                arguments = arguments_of(container, workload.metadata.namespace)
                flags, errors = _accepted_flags(parse, arguments.known, overrides)
                sidecars.append(InstalledSidecar(kind, workload, container, arguments, flags, parse(flags), errors))
    return _with_drivers(state, sidecars)


def sidecar_for(sidecars: Iterable[InstalledSidecar], driver: str) -> InstalledSidecar | None:
    """The sidecar of this driver, or None if there is none or several could be it."""
    candidates = [sidecar for sidecar in sidecars if driver in sidecar.drivers]
    return candidates[0] if len(candidates) == 1 else None


def known_drivers(state: ClusterState) -> list[str]:
    """The CSI drivers that a node, a CSIDriver or a class names."""
    names = set(state.drivers)
    for csi_node in state.csi_nodes.values():
        names.update(entry.name for entry in csi_node.spec.drivers or ())
    names.update(map(driver_of, state.classes.values()))
    return sorted(names - {""})


def sidecar_container(workload: Workload) -> Container | None:
    """The sidecar is known by its image, or failing that by its name."""
    pod = workload.spec.template.spec
    containers = [one for one in (*pod.containers, *pod.init_containers) if not _does_another_job(one)]
    by_image = [one for one in containers if _SIDECAR_NAME.search(one.image.rpartition("/")[2])]
    by_name = [one for one in containers if _SIDECAR_NAME.search(one.name)]
    by_socket = [one for one in containers if "provisioner" in one.name and "csi-address" in " ".join(one.args)]
    return next(iter(by_image + by_name + by_socket), None)


def _does_another_job(container: Container) -> bool:
    """Our image also runs the subcommands, the drivers, and the dry run beside the real sidecar."""
    words = [*container.command[1:], *container.args]
    is_subcommand = words[:1] in (["webhook"], ["label-nodes"], ["upgrade-volumes"], ["move"], ["rebind"])
    is_dry_run = any(word.lstrip("-") in ("dry-run", "dry-run=true") for word in words)
    return is_subcommand or is_dry_run or container.program.endswith("-driver")


def _accepted_flags(
    parse: ParseFlags, arguments: Sequence[str], overrides: Sequence[str]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The sidecar stops at its first bad argument. Here each one is reported, and the others still count."""
    try:
        parse([*arguments, *overrides])
        return (*arguments, *overrides), ()
    except UsageError as error:
        first_error = str(error)
    accepted: list[str] = []
    errors = []
    for flag in _split_into_flags(arguments):
        try:
            parse([*accepted, *flag, *overrides])
            accepted += flag
        except UsageError as error:
            errors.append(str(error))
    return (*accepted, *overrides), tuple(errors or [first_error])


def _split_into_flags(arguments: Sequence[str]) -> list[list[str]]:
    """Each flag with the words that follow it."""
    flags: list[list[str]] = []
    for word in arguments:
        is_flag = word.startswith("-") and not word[1:].isdecimal()
        if is_flag or not flags:
            flags.append([])
        flags[-1].append(word)
    return flags


def _with_drivers(state: ClusterState, sidecars: Sequence[InstalledSidecar]) -> list[InstalledSidecar]:
    """A sidecar that nothing ties to a driver may serve any driver that no other sidecar is tied to."""
    known = known_drivers(state)
    evidence = [_drivers_led(state, sidecar, known) or _drivers_mentioned(sidecar, known) for sidecar in sidecars]
    unclaimed = tuple(driver for driver in known if not any(driver in drivers for drivers in evidence))
    return [
        replace(sidecar, drivers=drivers or unclaimed, identified=bool(drivers))
        for sidecar, drivers in zip(sidecars, evidence, strict=True)
    ]


def _drivers_led(state: ClusterState, sidecar: InstalledSidecar, known: Sequence[str]) -> tuple[str, ...]:
    """The holder of a driver's Lease starts with its pod's name, which is made from the workload's."""
    suffix = _POD_SUFFIXES[sidecar.kind]
    own_pod = re.compile(rf"{re.escape(sidecar.workload.metadata.name)}{suffix}(?![a-z0-9-])")
    led = []
    for driver in known:
        lease = state.leases.get((sidecar.lease_namespace, lease_name(driver)))
        if lease and own_pod.match(lease.spec.holder_identity or ""):
            led.append(driver)
    return tuple(led)


def _drivers_mentioned(sidecar: InstalledSidecar, known: Sequence[str]) -> tuple[str, ...]:
    return tuple(driver for driver in known if names_driver(sidecar.workload, driver))


def names_driver(workload: Workload, driver: str) -> bool:
    words: list[str] = []
    for container in workload.spec.template.spec.containers:
        words += [*container.command, *container.args, *(variable.value for variable in container.env)]
    return re.search(rf"(?<![\w.-]){re.escape(driver)}(?![\w.-])", " ".join(words)) is not None
