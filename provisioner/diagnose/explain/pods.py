"""Where a pod stands: which nodes can take it, or why it does not start on the one that it has.

Our model of the scheduler gives the most exact cause, so it is asked first. If it finds nothing, whatever the cluster
reports against the pod still makes it stuck.
"""

from collections import defaultdict
from functools import cached_property

from provisioner.diagnose.explain import reported
from provisioner.diagnose.explain.attachments import attachment_error
from provisioner.diagnose.explain.placement import RuleConflict, autoscaler_hint, conflict_of, danger_warning
from provisioner.diagnose.explain.prediction import predict_claim
from provisioner.diagnose.explain.progress import weigh
from provisioner.diagnose.explain.reports import ClaimReport, Exclusion, NodeGroup, PodReport, Rank
from provisioner.diagnose.reports import Problem
from provisioner.diagnose.scheduler.cluster import Cluster
from provisioner.diagnose.scheduler.conflict import members, signatures
from provisioner.diagnose.scheduler.rules import Rule
from provisioner.diagnose.scheduler.verdict import NOT_JUDGED, Verdict
from provisioner.diagnose.wording import counted, listed
from provisioner.kube.api.pods import DEFAULT_SCHEDULER, Pod
from provisioner.kube.api.types import Claim, Event

_UNREACHABLE = "node.kubernetes.io/unreachable"
_NOT_READY = "node.kubernetes.io/not-ready"
_SICK_VOLUME = "VolumeConditionAbnormal"
_STARTING = ("", "ContainerCreating", "PodInitializing")
_LONG_TERMINATION = 60  # Seconds after the end of the grace period.
_SEE_NODE_LOGS = "See the logs of the kubelet and of the driver's node plugin on its node."
_NODE_DOWN = (
    "If the node is down for good, give it the taint node.kubernetes.io/out-of-service, which frees its volumes."
)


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
        if not state.knows("Node") and (self._node or self.complaint):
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
        pod = self._pod
        if pod.metadata.deletion_timestamp:
            return self._hanging_deletion()
        if pod.finished:
            return None
        if self._node and pod.started:
            return self._lost_node() or self._not_restarting()
        if problem := self._container_fault() or self._no_node() or self._stuck_claim():
            return problem
        return self._not_starting() if self._node else self._not_scheduled()

    @cached_property
    def concerns(self) -> list[str]:
        """What speaks against a pod that has started, short of making it stuck. Each follows the pod's name."""
        pod, state = self._pod, self._cluster.state
        if pod.finished or not pod.started:
            return []
        found = [f"has container {name} in {state.reason}" for name, state in pod.waiting_containers.items()]
        if not found and any(one.type == "Ready" and one.status != "True" for one in pod.status.conditions):
            found.append("is not ready")
        if pod.status.phase == "Unknown":
            found.append("is in the phase Unknown")
        if self._node_has_taint(_NOT_READY):
            found.append(f"is on node {self._node}, which is not ready")
        for name in pod.claim_names:
            claim = state.claims.get((pod.metadata.namespace, name))
            if claim and claim.metadata.deletion_timestamp:
                found.append(f"uses claim {name}, which is being deleted")
        # Other warnings may be from before it started.
        sick = [event for event in self._evidence.warnings_of("Pod", pod.metadata) if event.reason == _SICK_VOLUME]
        found += [f"has the warning {event.reason}: {reported.quoted(event.message)}" for event in sick[:1]]
        return found

    @cached_property
    def _node_warning(self) -> Event | None:
        """The last warning from the kubelet, or from the controller that attaches volumes."""
        events = self._evidence.warnings_of("Pod", self._pod.metadata)
        return next((event for event in events if event.reason != "FailedScheduling"), None)

    @cached_property
    def _own_names(self) -> set[str]:
        meta, storage = self._pod.metadata, self.verdict.storage
        volumes = [volume.metadata.name for volume in storage.bound.values()]
        return {meta.name, meta.namespace, self._node, *storage.claims, *volumes}

    def _claim_report(self, claim: Claim) -> ClaimReport:
        best = self.verdict.best_node
        free_volume = self.verdict.storage.free_volume(claim.metadata.name, best)
        report = predict_claim(self._cluster, claim, claim.selected_node or best, free_volume).report
        return report if report.state == "WaitingForPod" else weigh(self._cluster, claim, report)

    def _no_node(self) -> Problem | None:
        if self.conflict is None:
            return None
        head = f"It cannot run on node {self._node}" if self._node else "No node can take it"
        return Problem(f"{head}: {self.conflict.because}.", self.conflict.remedy, self.conflict.general)

    def _stuck_claim(self) -> Problem | None:
        for name, report in self.claims.items():
            if problem := report.problem:
                return problem._replace(summary=f"It is held up by claim {name}. {problem.summary}")
        return None

    def _not_scheduled(self) -> Problem | None:
        scheduler = self._pod.spec.scheduler_name
        if self.complaint:
            return reported.from_scheduler(scheduler, self.complaint, self._own_names)
        waited = self._evidence.long_wait(self._pod.metadata.created_at)
        # While a volume is made for it, a pod has neither a node nor a condition.
        if not waited or any(claim.selected_node for claim in self.verdict.storage.waiting.values()):
            return None
        if self._pod.spec.scheduling_gates:
            awaited = f"its scheduling {self._gates()} to be removed"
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
            if problem := attachment_error(self._cluster, volume, self._node):
                return problem
        if self._node_warning:
            return reported.from_event(self._node_warning, self._own_names, _SEE_NODE_LOGS)
        if problem := self._lost_node():
            return problem
        assigned = pod.status.start_time.timestamp() if pod.status.start_time else None
        if waited := self._evidence.long_wait(pod.metadata.created_at, assigned):
            summary = f"It is on node {self._node}, but has not started in {waited}, and no event says why."
            cause = "The pod has a node, but has long failed to start, and no event says why."
            return Problem(summary, _SEE_NODE_LOGS, cause)
        return None

    def _not_restarting(self) -> Problem | None:
        """After its node has restarted, a pod is still Running while the kubelet fails to mount its volumes again."""
        is_creating = any(state.reason == "ContainerCreating" for state in self._pod.waiting_containers.values())
        if is_creating and self._node_warning:
            return reported.from_event(self._node_warning, self._own_names, _SEE_NODE_LOGS)
        return None

    def _node_has_taint(self, key: str) -> bool:
        node = self._cluster.state.nodes.get(self._node)
        return node is not None and any(taint.key == key for taint in node.spec.taints)

    def _lost_node(self) -> Problem | None:
        state = self._cluster.state
        node = state.nodes.get(self._node)
        if self._node_has_taint(_UNREACHABLE):
            situation = "is unreachable"
        elif node is None and state.live and state.knows("Node"):
            situation = "does not exist"
        else:
            return None
        remedy = f"Bring the node back. {_NODE_DOWN}" if node else "Delete the pod, so that it is made again elsewhere."
        return Problem(f"Its node {self._node} {situation}.", remedy, f"The pod's node {self._node} {situation}.")

    def _hanging_deletion(self) -> Problem | None:
        meta = self._pod.metadata
        overdue = self._evidence.long_wait(meta.deleted_at, limit=_LONG_TERMINATION)
        if not overdue:
            return None
        if meta.finalizers:
            reason = f"it has the {listed('finalizer', meta.finalizers)}"
            remedy = "Check the controller that owns the finalizer. If that is gone for good, remove the finalizer."
        elif problem := self._lost_node():
            return problem._replace(summary=f"Its deletion is {overdue} overdue. {problem.summary}")
        else:
            reason = "the kubelet has not confirmed that its containers are stopped and its volumes unmounted"
            remedy = f"{_SEE_NODE_LOGS} {_NODE_DOWN}"
        return Problem(
            f"Its deletion hangs, and is {overdue} overdue: {reason}.", remedy, f"The pod's deletion hangs: {reason}."
        )

    def _gates(self) -> str:
        return listed("gate", (gate.name for gate in self._pod.spec.scheduling_gates))

    def report(self) -> PodReport:
        pod, verdict = self._pod, self.verdict
        ranks = [Rank(node=node, score=int(score)) for score, nodes in verdict.scores.sets.items() for node in nodes]
        report = PodReport(
            namespace=pod.metadata.namespace,
            name=pod.metadata.name,
            node=self._node,
            feasible_nodes=list(verdict.feasible),
            ranking=sorted(ranks, key=lambda rank: -rank.score),
            conflict=self.conflict.causes if self.conflict and not pod.metadata.deletion_timestamp else [],
            rules=list(map(_exclusion, verdict.rules)),
            risks=list(map(_exclusion, verdict.risks)),
            node_groups=self._node_groups(),
            claims=list(self.claims.values()),
            scheduler_message=self.complaint,
            warnings=self._warnings(),
            not_judged=NOT_JUDGED,
        )
        self._add_notes()
        return report.stuck(self.problem) if self.problem else self._not_stuck(report)

    def _not_stuck(self, report: PodReport) -> PodReport:
        """Only the kubelet can confirm that a pod is well. For a manifest, the question is just whether it fits."""
        pod, state = self._pod, self._cluster.state
        if pod.metadata.deletion_timestamp:
            return report.well("It is being deleted.", confirmed=False)
        if pod.finished:
            return report.well(f"It has ended ({pod.status.phase}).", confirmed=pod.status.phase == "Succeeded")
        if self._node and pod.status.phase == "Pending":
            return report.well(f"It is on node {self._node}, and is not running yet.", confirmed=False)
        if self._node:
            return report.well(f"It is on node {self._node}.", confirmed=pod.status.phase == "Running")
        if "Node" in state.unread:
            return report.well("Where it can go is not known, since nodes cannot be read.", confirmed=False)
        summary = f"{len(self.verdict.usable):,} of {counted(len(state.nodes), 'node')} can take it"
        if pod.metadata.uid or pod.status.phase:
            return report.well(f"{summary}, but it has not been placed yet.", confirmed=False)
        return report.well(f"{summary}.", confirmed=not state.has_gaps)

    def _warnings(self) -> list[str]:
        if self.conflict:
            hint = autoscaler_hint(self._cluster, self.conflict.causes)
            last_warning = reported.from_event(self._node_warning, ()).summary if self._node_warning else ""
            return [warning for warning in (last_warning, hint) if warning]
        warnings = [danger_warning(rule, nodes) for rule, nodes in self.verdict.dangers()]
        warnings += [f"It has started, but {concern}." for concern in self.concerns]
        if self._pod.started and not self._pod.finished:
            warnings += [f"Claim {name} is stuck. {one.summary}" for name, one in self.claims.items() if not one.ok]
        return warnings

    def _add_notes(self) -> None:
        state, spec = self._cluster.state, self._pod.spec
        if not self._node and spec.scheduling_gates:
            state.note_gap(f"The scheduler leaves a pod alone for as long as it has the scheduling {self._gates()}.")
        if not self._node and spec.scheduler_name != DEFAULT_SCHEDULER:
            state.note_gap(f"The pod is for the scheduler {spec.scheduler_name}. These are the default one's rules.")

    def _node_groups(self) -> list[NodeGroup]:
        """By zone, and within one those first that the fewest rules exclude."""
        nodes = self._cluster.nodes
        found: dict[tuple[str, int], list[str]] = defaultdict(list)
        for mask, names in signatures(nodes.all, self.verdict.rules).items():
            for name in names:
                found[nodes.zone_of[name], mask].append(name)
        groups = [
            NodeGroup(zone=zone, nodes=names, excluded_by=list(members(mask))) for (zone, mask), names in found.items()
        ]
        return sorted(groups, key=lambda group: (not group.zone, group.zone, len(group.excluded_by), group.nodes[0]))


def explain_pod(cluster: Cluster, pod: Pod) -> PodReport:
    return PodDiagnosis(cluster, pod).report()


def stuck_user_warnings(cluster: Cluster, claim: Claim) -> list[str]:
    """A claim can be bound while its pod gets nowhere. The first such pod stands for all."""
    for pod in cluster.users(claim):
        if problem := PodDiagnosis(cluster, pod).problem:
            return [f"Pod {pod.metadata.name}, which uses claim {claim.metadata.name}, is stuck. {problem.summary}"]
    return []


def _exclusion(rule: Rule) -> Exclusion:
    message = rule.words(rule.excluded)
    return Exclusion(rule=rule.kind, message=message, remedy=rule.remedy, excluded_nodes=list(rule.excluded))
