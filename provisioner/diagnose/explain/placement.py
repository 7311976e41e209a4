"""Puts the scheduler's verdict on a pod into words, for `explain` and `plan` alike."""

from collections.abc import Mapping
from typing import NamedTuple

from provisioner.diagnose import remedies
from provisioner.diagnose.explain.reports import ClaimReport
from provisioner.diagnose.reports import Cause
from provisioner.diagnose.scheduler.cluster import Cluster
from provisioner.diagnose.scheduler.nodes.node_set import NodeSet
from provisioner.diagnose.scheduler.rules import Rule
from provisioner.diagnose.scheduler.verdict import Verdict
from provisioner.diagnose.wording import sentence
from provisioner.kube.api.pods import Pod

# No further node lifts these rules.
_BEYOND_NEW_NODES = {
    *("claim", "request", "nodeName", "selectedNode", "staticVolume", "removedPlugin", "lifecycleMode"),
    *("readWriteOnce", "sameVolume", "volumeDeleted"),
}
VOLUME_BEING_DELETED = "The PV is being deleted, but is still bound to its claim."


class RuleConflict(NamedTuple):
    """The smallest set of rules that leaves a pod no node."""

    causes: list[Cause]
    general: str  # One sentence without the pod's own names. If a stuck claim is behind it, that claim's.

    @property
    def because(self) -> str:
        return "; ".join(cause.message for cause in self.causes)

    @property
    def remedy(self) -> str:
        return remedies.joined(cause.remedy for cause in self.causes)


def conflict_of(pod: Pod, verdict: Verdict, claims: Mapping[str, ClaimReport]) -> RuleConflict | None:
    """`claims` are the reports of the pod's claims, which know more about a claim than its rule does."""
    rules = verdict.conflict()
    if not rules:
        return None
    if pod.spec.node_name and pod.status.phase:
        # Its nodeName is the scheduler's work, and no rule that its author could lift.
        rules = [(rule, clause) for rule, clause in rules if rule.kind != "nodeName"] or rules
    head = "The pod cannot start on its node" if pod.spec.node_name else "No node can take the pod"
    general = f"{head}: {'; '.join(rule.gist for rule, _ in rules)}."
    causes = []
    for rule, clause in rules:
        cause = Cause(rule=rule.kind, message=clause, remedy=rule.remedy)
        if rule.kind == "volumeDeleted":
            general = VOLUME_BEING_DELETED
        elif problem := claims[rule.claim].problem if rule.claim in claims else None:
            general = problem.cause
            if rule.awaits_volume or (rule.kind == "request" and problem.summary != problem.cause):
                cause.message = f"its claim {rule.claim} gets no volume: {problem.summary.rstrip('.')}"
                cause.remedy = problem.remedy
        elif rule.cause:
            general = rule.cause
        causes.append(cause)
    return RuleConflict(causes, general)


def danger_warning(rule: Rule, nodes: NodeSet) -> str:
    return f"{sentence(rule.words(nodes))} The scheduler does not check that. {rule.remedy}"


def autoscaler_hint(cluster: Cluster, causes: list[Cause]) -> str:
    """A sentence for a pod that a new node could take, in a cluster that has an autoscaler. Otherwise ""."""
    if not causes or any(cause.rule in _BEYOND_NEW_NODES for cause in causes) or not cluster.evidence.autoscaler:
        return ""
    return (
        f"{cluster.evidence.autoscaler} is an autoscaler in this cluster, and may add the nodes that are missing. "
        "Whether its node pools have such nodes is not judged."
    )
