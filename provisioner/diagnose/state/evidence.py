"""What the cluster itself reports: Warning events, attachments, ages, and whether a driver's sidecar is alive."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from provisioner.diagnose.reports import Problem
from provisioner.diagnose.state.cluster_state import ClusterState
from provisioner.diagnose.state.kinds import WORKLOADS
from provisioner.diagnose.state.manifests import Workload
from provisioner.diagnose.state.sidecars import InstalledSidecar, known_drivers, names_driver, sidecar_for
from provisioner.diagnose.state.thinning import RESIZE_ASKED
from provisioner.diagnose.wording import duration, kubectl
from provisioner.kube.api.names import lease_name
from provisioner.kube.api.pods import Pod
from provisioner.kube.api.selectors import matches
from provisioner.kube.api.types import Attachment, BriefMeta, Event, Lease, Volume

# What takes seconds in a sound cluster counts as stuck after this many seconds.
LONG_WAIT = 300
# Whoever still has a complaint repeats its event more often than this.
_RECENT = 1800
# For clocks that differ, a change of leader, and the time that it takes to list a large cluster.
_LEASE_TOLERANCE = 60
_DEFAULT_LEASE_DURATION = 15
_HEARTBEATS = "kube-node-lease"
_OF_NO_NAMESPACE = ("PersistentVolume", "VolumeSnapshotContent")
# For each: a part of the name of its pods and its Deployment, and its labels, taints and kinds.
_AUTOSCALERS = {
    "Karpenter": ("karpenter", ("karpenter.sh/nodepool", "karpenter.sh/provisioner-name", "kind NodePool")),
    "Cluster Autoscaler": (
        "cluster-autoscaler",
        ("DeletionCandidateOfClusterAutoscaler", "ToBeDeletedByClusterAutoscaler", "kind ClusterAutoscaler"),
    ),
}


class Companion(NamedTuple):
    """Another sidecar of a driver, beside its provisioner."""

    role: str
    lease_prefix: str


ATTACHER = Companion("attacher", "external-attacher-leader-")
RESIZER = Companion("resizer", "external-resizer-")


def _renewed_at(lease: Lease) -> float:
    return lease.spec.renew_time.timestamp() if lease.spec.renew_time else 0


class Evidence:
    def __init__(self, state: ClusterState, installed: Sequence[InstalledSidecar]) -> None:
        self._state = state
        self._installed = installed
        self._sidecar_problems: dict[str, Problem | None] = {}
        self._companion_problems: dict[tuple[str, Companion], Problem | None] = {}

    def seconds_since(self, *moments: float | None) -> float | None:
        """Since the latest of the moments that are known, or None if none is."""
        known = [moment for moment in moments if moment is not None]
        return self._now - max(known) if known else None

    def long_wait(self, *moments: float | None, limit: float = LONG_WAIT) -> str:
        """The time since the latest of the moments, in words. Empty unless it is known to be past the limit."""
        seconds = self.seconds_since(*moments)
        return duration(seconds) if seconds is not None and seconds > limit else ""

    def warnings_of(self, kind: str, meta: BriefMeta) -> list[Event]:
        """The newest first. Those about an earlier object of the same name are left out."""
        events = self._warnings.get((kind, meta.namespace, meta.name))
        if not events:
            return []
        own = (event for event in events if event.involved_object.uid in ("", meta.uid))
        return sorted(own, key=lambda event: -event.last_seen)

    def resize_asked_at(self, claim: BriefMeta) -> float | None:
        """Kubernetes reports each new request to grow a CSI volume, and no field of the claim has that time."""
        return self._resize_requests.get(claim.uid)

    def is_recent(self, event: Event) -> bool:
        """Files that do not tell their age are taken to be as old as their newest event, so that none goes unheeded."""
        return not event.last_seen or event.last_seen > (self._saved_at or self._newest_event) - _RECENT

    def attachments_of(self, volume: Volume, node: str = "") -> list[Attachment]:
        """To this node, or to any. A shared volume can have one for each node of the cluster."""
        return self._attachments.get((volume.metadata.name, node), [])

    @cached_property
    def autoscaler(self) -> str:
        """The name of a node autoscaler of which the cluster shows a trace, or ""."""
        state = self._state
        traces = {f"kind {kind}" for kind in state.skipped}
        for node in state.nodes.values():
            traces.update(node.metadata.labels, (taint.key for taint in node.spec.taints))
        programs = " ".join(name for table in (state.pods, state.tables["Deployment"]) for _, name in table)
        for autoscaler, (program, own_traces) in _AUTOSCALERS.items():
            if program in programs or not traces.isdisjoint(own_traces):
                return autoscaler
        return ""

    def sidecar_problem(self, driver: str) -> Problem | None:
        """Why no sidecar serves the driver, if the cluster shows that."""
        if driver not in self._sidecar_problems:
            sidecar = sidecar_for(self._installed, driver)
            if sidecar and not sidecar.identified and len(sidecar.drivers) > 1:
                sidecar = None  # It may be another driver's, and then its state proves nothing.
            in_workload = self._workload_problem(driver, sidecar) if sidecar else None
            self._sidecar_problems[driver] = in_workload or self._lease_problem(driver, sidecar)
        return self._sidecar_problems[driver]

    def dead_sidecars(self) -> dict[str, Problem]:
        """By driver, whether or not a claim waits for it."""
        problems = {driver: self.sidecar_problem(driver) for driver in known_drivers(self._state)}
        return {driver: problem for driver, problem in problems.items() if problem}

    def companion_problem(self, driver: str, companion: Companion) -> Problem | None:
        """Why the driver's attacher or resizer does no work, if the cluster shows that."""
        if (driver, companion) not in self._companion_problems:
            self._companion_problems[driver, companion] = self._companion_problem(driver, companion)
        return self._companion_problems[driver, companion]

    def _companion_problem(self, driver: str, companion: Companion) -> Problem | None:
        role, sidecar = companion.role, sidecar_for(self._installed, driver)
        is_beside_sidecar = sidecar is not None and _runs(sidecar.workload, role)
        if is_beside_sidecar and (problem := self.sidecar_problem(driver)):
            return problem
        if lease := self._newest_lease(lease_name(companion.lease_prefix + driver)):
            if not self._silence_of(lease):
                return None
            summary = f"The {role} of {driver} does not run: its Lease {lease.metadata.name} has expired."
            return Problem(summary, f"Check that the driver's csi-{role} container runs, and see its log.", summary)
        if sidecar is None or not sidecar.identified or is_beside_sidecar:
            return None
        workloads = (workload for kind in WORKLOADS for workload in self._state.tables[kind].values())
        if any(_runs(one, role) for one in workloads if one.metadata.namespace == sidecar.namespace):
            return None
        summary = f"The driver {driver} has no {role}: {sidecar.title} has no csi-{role} container."
        return Problem(summary, f"Add the csi-{role} sidecar, if the driver supports it.", summary)

    def node_plugin_problem(self, driver: str, node: str) -> Problem | None:
        """The driver's node plugin is the DaemonSet whose arguments name it, as the registrar's socket path does."""
        for pod in self._faulty_daemons.get(node, ()):
            owners = (owner.name for owner in pod.metadata.owner_references if owner.kind == "DaemonSet")
            daemon_set = self._state.tables["DaemonSet"].get((pod.metadata.namespace, next(owners)))
            if daemon_set and names_driver(daemon_set, driver):
                cause = f"The node plugin of {driver} does not work on the pod's node"
                command = kubectl("describe", f"pod/{pod.metadata.name}", namespace=pod.metadata.namespace)
                return Problem(f"{cause}: {_fault_of(pod)}.", f"See {command}, and that pod's logs.", f"{cause}.")
        return None

    @cached_property
    def _faulty_daemons(self) -> dict[str, list[Pod]]:
        """By node."""
        found = defaultdict(list)
        for pod in self._state.pods.values():
            if any(owner.kind == "DaemonSet" for owner in pod.metadata.owner_references) and _fault_of(pod):
                found[pod.spec.node_name].append(pod)
        return found

    def _newest_lease(self, name: str) -> Lease | None:
        leases = (lease for (_, other), lease in self._state.leases.items() if other == name)
        return max(leases, key=_renewed_at, default=None)

    def _silence_of(self, lease: Lease) -> str:
        limit = (lease.spec.lease_duration_seconds or _DEFAULT_LEASE_DURATION) + _LEASE_TOLERANCE
        return self.long_wait(_renewed_at(lease) or None, limit=limit)

    def _workload_problem(self, driver: str, sidecar: InstalledSidecar) -> Problem | None:
        workload = sidecar.workload
        subject = f"The sidecar of {driver} does not run: {sidecar.title} in namespace {sidecar.namespace}"
        if workload.spec.replicas == 0:
            summary = f"{subject} has 0 replicas."
            command = kubectl("scale", sidecar.title, "--replicas=1", namespace=sidecar.namespace)
            return Problem(summary, f"Start it with {command}.", summary)
        pods = [
            pod
            for (namespace, _), pod in self._state.pods.items()
            if namespace == sidecar.namespace and matches(workload.spec.selector, pod.metadata.labels)
        ]
        faults = [_fault_of(pod) for pod in pods]
        # Files may just leave the pods out.
        if not all(faults) or not (pods or (self._state.live and self._state.knows("Pod"))):
            return None
        summary = f"{subject} has no working pod{f' ({faults[0]})' if faults else ''}."
        command = kubectl(
            "describe", f"pod/{pods[0].metadata.name}" if pods else sidecar.title, namespace=sidecar.namespace
        )
        return Problem(summary, f"See {command}, and the logs of the sidecar and the driver.", summary)

    def _lease_problem(self, driver: str, sidecar: InstalledSidecar | None) -> Problem | None:
        if sidecar and not sidecar.settings.leader_election:
            return None
        remedy = f"Check that the controller pod of {driver} runs, and that its sidecar can reach the driver's socket."
        if sidecar:
            command = kubectl("logs", sidecar.title, "-c", sidecar.container.name, namespace=sidecar.namespace)
            remedy += f" See {command}."
        name = lease_name(driver)
        lease = self._newest_lease(name)
        if lease is None:
            if not (sidecar and sidecar.workload.metadata.uid and self._state.knows("Lease")):
                return None
            absent = self._state.absent("Lease")
            summary = f"No sidecar of {driver} has become the leader: its Lease {name} {absent}."
            return Problem(summary, remedy, summary)
        if silence := self._silence_of(lease):
            summary = (
                f"No sidecar of {driver} is running: its leader's Lease {lease.metadata.namespace}/{name} has expired"
            )
            return Problem(f"{summary}, and was last renewed {silence} ago.", remedy, f"{summary}.")
        return None

    @cached_property
    def _saved_at(self) -> float:
        """Files may be old. The kubelets' Leases, if they hold any, tell when they were saved. Otherwise this is 0."""
        state = self._state
        if state.live:
            return state.now
        heartbeats = (_renewed_at(lease) for (namespace, _), lease in state.leases.items() if namespace == _HEARTBEATS)
        return max(heartbeats, default=0)

    @cached_property
    def _newest_event(self) -> float:
        return max(event.last_seen for event in self._state.events.values())

    @cached_property
    def _now(self) -> float:
        if not self._saved_at:
            self._state.note(
                f"Ages count up to now, since the files hold no Lease of {_HEARTBEATS} to tell when they were saved."
            )
        return self._saved_at or self._state.now

    @cached_property
    def _warnings(self) -> dict[tuple[str, str, str], list[Event]]:
        found = defaultdict(list)
        for event in self._state.events.values():
            about = event.involved_object
            if event.type == "Warning" and not event.is_harmless_conflict:
                namespace = "" if about.kind in _OF_NO_NAMESPACE else about.namespace or event.metadata.namespace
                found[about.kind, namespace, about.name].append(event)
        return found

    @cached_property
    def _resize_requests(self) -> dict[str, float | None]:
        """By the claim's UID. The latest event counts."""
        events = (one for one in self._state.events.values() if one.reason == RESIZE_ASKED and one.involved_object.uid)
        by_age = sorted(events, key=lambda event: event.metadata.created_at or 0)
        return {event.involved_object.uid: event.metadata.created_at for event in by_age}

    @cached_property
    def _attachments(self) -> dict[tuple[str, str], list[Attachment]]:
        found = defaultdict(list)
        for attachment in self._state.attachments.values():
            for node in {"", attachment.spec.node_name}:
                found[attachment.spec.source.persistent_volume_name, node].append(attachment)
        return found


def _runs(workload: Workload, role: str) -> bool:
    return any(role in one.name or role in one.image for one in workload.spec.template.spec.containers)


def _fault_of(pod: Pod) -> str:
    """Why a pod of the sidecar's workload does no work, or "" if nothing shows that."""
    name = pod.metadata.name
    if pod.status.phase not in ("", "Running"):
        return f"pod {name} is {pod.status.phase}"
    for container, waiting in pod.waiting_containers.items():
        return f"container {container} of pod {name} is in {waiting.reason or 'a waiting state'}"
    return ""
