"""Where a pod stands: which nodes can take it, or why it does not start on the one that it has.

Our model of the scheduler gives the most exact cause, so it is asked first. If it finds nothing, whatever the cluster
reports against the pod still makes it stuck.
"""

from functools import cached_property

from provisioner.diagnose import remedies
from provisioner.diagnose.explain import doubts, reported
from provisioner.diagnose.explain.attachments import attachment_problem
from provisioner.diagnose.explain.placement import RuleConflict, conflict_of
from provisioner.diagnose.explain.progress import judge_binding
from provisioner.diagnose.explain.repairs import repair_problem
from provisioner.diagnose.explain.reports import ClaimReport
from provisioner.diagnose.explain.secrets import with_secret
from provisioner.diagnose.reports import Problem
from provisioner.diagnose.scheduler.cluster import Cluster
from provisioner.diagnose.scheduler.verdict import Verdict
from provisioner.diagnose.scheduler.volumes.risks import READ_WRITE_ONCE
from provisioner.diagnose.state.cluster_state import key_of
from provisioner.diagnose.wording import listed
from provisioner.kube.api.pods import Pod
from provisioner.kube.api.types import Claim, Event, NodeWithStatus
from provisioner.volumes.drivers import driver_behind

_UNREACHABLE = "node.kubernetes.io/unreachable"
_STARTING = ("", "ContainerCreating", "PodInitializing")
_LONG_TERMINATION = 60  # Seconds after the end of the grace period.
_SEE_NODE_LOGS = "See the logs of the kubelet and of the driver's node plugin on its node."


class PodDiagnosis:
    """Each part is worked out when it is first asked for, so that a triage pays only for `problem`."""

    def __init__(self, cluster: Cluster, pod: Pod) -> None:
        self._cluster = cluster
        self._evidence = cluster.evidence
        self._pod = pod
        self._node = pod.spec.node_name

    @cached_property
    def verdict(self) -> Verdict:
        return Verdict(self._cluster, self._pod)

    @cached_property
    def claims(self) -> dict[str, ClaimReport]:
        """As they stand if the pod goes to its best node."""
        return {name: self._claim_report(claim) for name, claim in self.verdict.storage.claims.items() if claim}

    @cached_property
    def conflict(self) -> RuleConflict | None:
        state = self._cluster.state
        if "Node" in state.unread or self._pod.finished or (self._node and self._pod.started):
            return None
        if self._container_fault():  # Then the kubelet has mounted the volumes, whatever our model says.
            return None
        if self._repair or (not state.knows("Node") and (self._node or self.complaint)):
            return None
        return conflict_of(self._pod, self.verdict, self.claims)

    @cached_property
    def complaint(self) -> str:
        """What the scheduler last held against a pod that has no node."""
        if self._node:
            return ""
        for condition in self._pod.status.conditions:
            if condition.type == "PodScheduled" and condition.status != "True":
                return "" if condition.reason == "SchedulingGated" else condition.message or condition.reason
        events = self._evidence.warnings_of("Pod", self._pod.metadata)
        return next((event.message for event in events if event.reason == "FailedScheduling"), "")

    @cached_property
    def problem(self) -> Problem | None:
        """Many a remedy ends the pod, and with it a claim that only the pod still keeps."""
        found = self._problem()
        if found is None:
            return None
        return found._replace(remedy=remedies.retain_before_pods_go(self._cluster.state, [self._pod], found.remedy))

    def _problem(self) -> Problem | None:
        pod = self._pod
        if pod.metadata.deletion_timestamp:
            return self._hanging_deletion()
        if pod.finished:
            return None
        if self._node and pod.started:
            return self._lost_node() or self._not_restarting()
        if problem := self._container_fault() or self._repair or self._no_node() or self._stuck_claim():
            return problem
        return self._not_starting() if self._node else self._not_scheduled()

    @cached_property
    def _repair(self) -> Problem | None:
        state = self._cluster.state
        for name in self._pod.claim_names:
            claim = state.claims.get((self._pod.metadata.namespace, name))
            if claim and (problem := repair_problem(claim, state.volumes.get(claim.spec.volume_name))):
                return problem
        return None

    @cached_property
    def node_warning(self) -> Event | None:
        """The last warning from the kubelet, or from the controller that attaches volumes."""
        events = self._evidence.warnings_of("Pod", self._pod.metadata)
        return min((one for one in events if one.reason != "FailedScheduling"), key=reported.is_summary, default=None)

    @cached_property
    def _own_names(self) -> set[str]:
        meta, storage = self._pod.metadata, self.verdict.storage
        volumes = [volume.metadata.name for volume in storage.bound.values()]
        return {meta.name, meta.namespace, self._node, *storage.claims, *volumes}

    def _claim_report(self, claim: Claim) -> ClaimReport:
        best = self.verdict.best_node
        free_volume = self.verdict.storage.free_volume(claim.metadata.name, best)
        return judge_binding(self._cluster, claim, best, free_volume)

    def _no_node(self) -> Problem | None:
        if self.conflict is None:
            return None
        head = f"It cannot run on node {self._node}" if self._node else "No node can take it"
        summary = f"{head}: {self.conflict.because}."
        rules = {cause.rule for cause in self.conflict.causes}
        behind = self._not_let_go() if READ_WRITE_ONCE in rules else None
        if behind := behind or (self._node_plugin_fault() if "driver" in rules else None):
            return behind._replace(summary=f"{summary} {behind.summary}")
        return Problem(summary, self.conflict.remedy, self.conflict.general)

    def _not_let_go(self) -> Problem | None:
        """Why another node keeps a volume: it cannot be detached, or the pod that has it is stuck."""
        for name, volume in self.verdict.storage.bound.items():
            if problem := attachment_problem(self._cluster, volume):
                return problem
            for other in self._cluster.users_of((self._pod.metadata.namespace, name)):
                is_holder = other.started and other.spec.node_name and key_of(other) != key_of(self._pod)
                if is_holder and (problem := PodDiagnosis(self._cluster, other).problem):
                    return problem._replace(summary=f"Pod {other.metadata.name} is stuck. {problem.summary}")
        return None

    def _stuck_claim(self) -> Problem | None:
        for name, report in self.claims.items():
            if problem := report.problem:
                return problem._replace(summary=f"It is held up by claim {name}. {problem.summary}")
        return None

    def _not_scheduled(self) -> Problem | None:
        scheduler = self._pod.spec.scheduler_name
        if self.node_warning and self.node_warning.reason == "FailedBinding":  # An ephemeral volume gets no claim.
            return reported.from_event(self.node_warning, self._own_names, "Correct what that message names.")
        if self.complaint:
            return reported.from_scheduler(scheduler, self.complaint, self._own_names)
        waited = self._evidence.long_wait(self._pod.metadata.created_at)
        # While a volume is made for it, a pod has neither a node nor a condition.
        if not waited or any(claim.selected_node for claim in self.verdict.storage.waiting.values()):
            return None
        if self._pod.spec.scheduling_gates:
            awaited = f"its scheduling {gates_of(self._pod)} to be removed"
            remedy = "Check the controller that owns the gate, or remove the gate from the pod."
        else:
            awaited = f"the scheduler {scheduler}, which has said nothing about it"
            remedy = f"Check that {scheduler} runs, and that the pod's schedulerName is spelled right."
        return Problem(f"It has waited {waited} for {awaited}.", remedy, f"The pod has waited long for {awaited}.")

    def _container_fault(self) -> Problem | None:
        for container, waiting in self._pod.waiting_containers.items():
            if waiting.reason not in _STARTING:
                detail = f": {reported.quoted(waiting.message)}" if waiting.message else ""
                remedy = "The kubelet has mounted the volumes. Correct the container's image or configuration."
                summary = f"It is on node {self._node}, but container {container} is in {waiting.reason}{detail}."
                return Problem(summary, remedy, f"A container of the pod is in {waiting.reason}.")
        return None

    def _not_starting(self) -> Problem | None:
        pod = self._pod
        for volume in self.verdict.storage.bound.values():
            if problem := attachment_problem(self._cluster, volume, self._node):
                return problem
        if problem := self._lost_node() or self._node_plugin_fault():
            return problem
        if self.node_warning:
            return self._failed_on_node(self.node_warning)
        assigned = pod.status.start_time.timestamp() if pod.status.start_time else None
        if waited := self._evidence.long_wait(pod.metadata.created_at, assigned):
            summary = f"It is on node {self._node}, but has not started in {waited}, and no event says why."
            cause = "The pod has a node, but has long failed to start, and no event says why."
            return Problem(summary, _SEE_NODE_LOGS, cause)
        return None

    def _not_restarting(self) -> Problem | None:
        """After its node has restarted, a pod is still Running while the kubelet fails to mount its volumes again."""
        is_creating = any(state.reason == "ContainerCreating" for state in self._pod.waiting_containers.values())
        if is_creating and self.node_warning:
            return self._failed_on_node(self.node_warning)
        return None

    def _node_plugin_fault(self) -> Problem | None:
        drivers = sorted({driver_behind(volume) for volume in self.verdict.storage.bound.values()} - {""})
        faults = (self._evidence.node_plugin_problem(driver, self._node) for driver in drivers if self._node)
        return next(filter(None, faults), None)

    def _failed_on_node(self, event: Event) -> Problem:
        problem = reported.from_event(event, self._own_names, _SEE_NODE_LOGS)
        for volume in self.verdict.storage.bound.values():
            source = volume.spec.csi
            if source and event.reason == "FailedMount" and volume.metadata.name in event.message:
                secret = source.node_stage_secret_ref or source.node_publish_secret_ref
                return with_secret(self._cluster.state, problem, secret)
        return problem

    def _lost_node(self) -> Problem | None:
        state = self._cluster.state
        node = state.nodes.get(self._node)
        if node and _is_unreachable(node):
            situation, remedy = "is unreachable", f"Bring the node back. {remedies.FENCE_NODE}"
        elif node is None and state.live and state.knows("Node"):
            situation, remedy = "does not exist", "Delete the pod, so that it is made again elsewhere."
        else:
            return None
        return Problem(f"Its node {self._node} {situation}.", remedy, f"The pod's node {self._node} {situation}.")

    def _hanging_deletion(self) -> Problem | None:
        meta = self._pod.metadata
        overdue = self._evidence.long_wait(meta.deleted_at, limit=_LONG_TERMINATION)
        if not overdue:
            return None
        if meta.finalizers:
            reason = f"it has the {listed('finalizer', meta.finalizers)}"
            remedy = remedies.ASK_FINALIZER_OWNER
        elif problem := self._lost_node():
            return problem._replace(summary=f"Its deletion is {overdue} overdue. {problem.summary}")
        else:
            reason = "the kubelet has not confirmed that its containers are stopped and its volumes unmounted"
            remedy = f"{_SEE_NODE_LOGS} {remedies.FENCE_NODE}"
        return Problem(
            f"Its deletion hangs, and is {overdue} overdue: {reason}.", remedy, f"The pod's deletion hangs: {reason}."
        )


def gates_of(pod: Pod) -> str:
    return listed("gate", (gate.name for gate in pod.spec.scheduling_gates))


def mount_problem(cluster: Cluster, claim: Claim) -> Problem | None:
    """For a bound claim: a pod of it is stuck, and the last warning from that pod's node names the claim's PV."""
    for pod in cluster.users(claim):
        diagnosis = PodDiagnosis(cluster, pod)
        warning = diagnosis.node_warning
        if warning and f'"{claim.spec.volume_name}"' in warning.message and (problem := diagnosis.problem):
            return problem._replace(summary=f"Pod {pod.metadata.name} cannot use it. {problem.summary}")
    return None


def user_warnings(cluster: Cluster, claim: Claim) -> list[str]:
    """A claim can be bound while its pod gets nowhere, or fails to use it. The first such pod stands for all."""
    for pod in cluster.users(claim):
        if problem := PodDiagnosis(cluster, pod).problem:
            return [f"Pod {pod.metadata.name}, which uses claim {claim.metadata.name}, is stuck. {problem.summary}"]
        if found := doubts.of_use(cluster, pod):
            return found
    return []


def _is_unreachable(node: NodeWithStatus) -> bool:
    is_silent = any(one.type == "Ready" and one.status == "Unknown" for one in node.status.conditions)
    return is_silent or any(taint.key == _UNREACHABLE for taint in node.spec.taints)
