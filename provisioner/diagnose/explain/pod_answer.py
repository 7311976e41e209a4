"""The whole answer about one pod: its diagnosis, the nodes and rules, and what keeps it from a tick."""

from collections import defaultdict
from collections.abc import Iterator

from provisioner.diagnose.explain import doubts, reported
from provisioner.diagnose.explain.attachments import attachment_problem
from provisioner.diagnose.explain.changes import change_problem
from provisioner.diagnose.explain.placement import autoscaler_hint, danger_warning
from provisioner.diagnose.explain.pods import PodDiagnosis, gates_of
from provisioner.diagnose.explain.reports import Exclusion, NodeGroup, PodReport, Rank
from provisioner.diagnose.scheduler.cluster import Cluster
from provisioner.diagnose.scheduler.conflict import members, signatures
from provisioner.diagnose.scheduler.rules import Rule
from provisioner.diagnose.scheduler.verdict import NOT_JUDGED
from provisioner.diagnose.wording import counted
from provisioner.kube.api.pods import DEFAULT_SCHEDULER, Pod


def explain_pod(cluster: Cluster, pod: Pod) -> PodReport:
    return _PodAnswer(cluster, pod).report()


class _PodAnswer:
    def __init__(self, cluster: Cluster, pod: Pod) -> None:
        self._cluster = cluster
        self._pod = pod
        self._node = pod.spec.node_name
        self._diagnosis = PodDiagnosis(cluster, pod)

    def report(self) -> PodReport:
        pod, verdict = self._pod, self._diagnosis.verdict
        ranks = [Rank(node=node, score=int(score)) for score, nodes in verdict.scores.sets.items() for node in nodes]
        report = PodReport(
            namespace=pod.metadata.namespace,
            name=pod.metadata.name,
            node=self._node,
            feasible_nodes=list(verdict.feasible),
            ranking=sorted(ranks, key=lambda rank: -rank.score),
            conflict=self._diagnosis.conflict.causes
            if self._diagnosis.conflict and not pod.metadata.deletion_timestamp
            else [],
            rules=list(map(_exclusion, verdict.rules)),
            risks=list(map(_exclusion, verdict.risks)),
            node_groups=self._node_groups(),
            claims=list(self._diagnosis.claims.values()),
            scheduler_message=self._diagnosis.complaint,
            warnings=self._warnings(),
            not_judged=[] if self._node else NOT_JUDGED,
        )
        self._add_notes()
        if self._diagnosis.problem:
            return report.stuck(self._diagnosis.problem)
        return self._not_stuck(report).doubted(warning for claim in report.claims for warning in claim.warnings)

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
        summary = f"{len(self._diagnosis.verdict.usable):,} of {counted(len(state.nodes), 'node')} can take it"
        if pod.metadata.uid or pod.status.phase:
            return report.well(f"{summary}, but it has not been placed yet.", confirmed=False)
        return report.well(f"{summary}.", confirmed=not state.has_gaps)

    def _warnings(self) -> list[str]:
        cluster, pod = self._cluster, self._pod
        if self._diagnosis.conflict:
            found = [autoscaler_hint(cluster, self._diagnosis.conflict.causes)]
        else:
            found = [danger_warning(rule, nodes) for rule, nodes in self._diagnosis.verdict.dangers()]
        if self._diagnosis.problem:
            last = reported.from_event(self._diagnosis.node_warning, ()).summary if self._diagnosis.node_warning else ""
            found.append("" if last in self._diagnosis.problem.summary else last)
        elif pod.started:
            found += doubts.of_pod(cluster, pod)
        if not pod.finished and not self._diagnosis.problem:
            found += self._storage_warnings()
        return [warning for warning in found if warning]

    def _storage_warnings(self) -> Iterator[str]:
        """A pod goes on running beside a claim or a PV that is in trouble."""
        cluster = self._cluster
        for name, claim in self._diagnosis.verdict.storage.claims.items():
            if claim is None:
                continue
            volume = cluster.state.volumes.get(claim.spec.volume_name)
            problem = self._diagnosis.claims[name].problem
            if volume and problem is None:
                problem = change_problem(cluster, claim, volume) or attachment_problem(cluster, volume)
            if problem:
                yield f"Claim {name} is stuck. {problem.summary}"
            else:
                yield from doubts.of_claim(cluster, claim)
                yield from doubts.of_volume(cluster, volume) if volume else ()
        if self._pod.started:
            needed = doubts.FOR_VOLUMES if self._pod.claim_names else ("Node",)
            yield from doubts.of_input(cluster.state, self._pod.metadata.namespace, needed)

    def _add_notes(self) -> None:
        state, spec = self._cluster.state, self._pod.spec
        if not self._node and spec.scheduling_gates:
            state.note_gap(
                f"The scheduler leaves a pod alone for as long as it has the scheduling {gates_of(self._pod)}."
            )
        if not self._node and spec.scheduler_name != DEFAULT_SCHEDULER:
            state.note_gap(f"The pod is for the scheduler {spec.scheduler_name}. These are the default one's rules.")

    def _node_groups(self) -> list[NodeGroup]:
        """By zone, and within one those first that the fewest rules exclude."""
        nodes = self._cluster.nodes
        found: dict[tuple[str, int], list[str]] = defaultdict(list)
        for mask, names in signatures(nodes.all, self._diagnosis.verdict.rules).items():
            for name in names:
                found[nodes.zone_of[name], mask].append(name)
        groups = [
            NodeGroup(zone=zone, nodes=names, excluded_by=list(members(mask))) for (zone, mask), names in found.items()
        ]
        return sorted(groups, key=lambda group: (not group.zone, group.zone, len(group.excluded_by), group.nodes[0]))


def _exclusion(rule: Rule) -> Exclusion:
    message = rule.words(rule.excluded)
    return Exclusion(rule=rule.kind, message=message, remedy=rule.remedy, excluded_nodes=list(rule.excluded))
