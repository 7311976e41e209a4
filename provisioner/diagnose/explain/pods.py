"""Which nodes can take a pod, and what excludes the others."""

import re
from collections import defaultdict

from provisioner.diagnose.explain.claims import predict_claim
from provisioner.diagnose.explain.reports import Exclusion, NodeGroup, PodReport, Rank
from provisioner.diagnose.reports import Cause
from provisioner.diagnose.scheduler.cluster import Cluster
from provisioner.diagnose.scheduler.conflict import members
from provisioner.diagnose.scheduler.verdict import NOT_JUDGED, Verdict, because
from provisioner.diagnose.wording import counted, listed
from provisioner.kube.api.pods import Pod

# The scheduler's words for what we do not judge. Any other complaint that we cannot confirm is out of date.
_BEYOND_US = re.compile("Insufficient |Too many pods|free ports|max volume count|no available disk|resourceclaim")


def explain_pod(cluster: Cluster, pod: Pod) -> PodReport:
    verdict, snapshot = Verdict(cluster, pod), cluster.snapshot
    conditions = (one for one in pod.status.conditions if (one.type, one.reason) == ("PodScheduled", "Unschedulable"))
    complaint = "" if pod.spec.node_name else next((one.message for one in conditions), "")
    ok, summary, causes = _standing(cluster, pod, verdict, complaint)
    best = verdict.best_node()
    claims = [
        predict_claim(cluster, claim, claim.selected_node or best, verdict.storage.static[name].get(best))[0]
        for name, claim in verdict.storage.claims.items()
        if claim
    ]
    if ok and pod.status.phase in ("", "Pending") and (stuck := [claim.name for claim in claims if not claim.ok]):
        ok, summary = False, f"{summary} But it is held up by {listed('claim', stuck)}."
    if not pod.spec.node_name and pod.spec.scheduling_gates:
        gates = listed("gate", (gate.name for gate in pod.spec.scheduling_gates))
        snapshot.note(f"The scheduler leaves the pod alone for as long as it has the scheduling {gates}.")
    if not pod.spec.node_name and pod.spec.scheduler_name != "default-scheduler":
        snapshot.note(f"The pod is for the scheduler {pod.spec.scheduler_name}. These are the default one's rules.")
    return PodReport(
        namespace=pod.metadata.namespace,
        name=pod.metadata.name,
        ok=ok,
        summary=summary,
        node=pod.spec.node_name,
        feasible_nodes=sorted(verdict.feasible),
        ranking=[Rank(node=n, score=s) for n, s in sorted(verdict.scores.items(), key=lambda one: (-one[1], one[0]))],
        conflict=causes,
        rules=[
            Exclusion(rule=r.kind, message=r.words(r.excluded), way_out=r.way_out, excluded_nodes=sorted(r.excluded))
            for r in verdict.rules
        ],
        node_groups=_node_groups(cluster, verdict),
        claims=claims,
        scheduler_message=complaint,
        not_judged=NOT_JUDGED,
    )


def _standing(cluster: Cluster, pod: Pod, verdict: Verdict, complaint: str) -> tuple[bool, str, list[Cause]]:
    node, snapshot = pod.spec.node_name, cluster.snapshot
    if pod.finished:
        return True, f"It has ended ({pod.status.phase}).", []
    if node and (verdict.feasible or pod.status.phase == "Running" or not snapshot.knows("Node")):
        return True, f"It is on node {node}.", []
    if "Node" in snapshot.unread:
        return not complaint, "Where it can go is not known, since nodes cannot be read.", []
    if causes := verdict.causes():
        head = f"It cannot run on node {node}" if node else "No node can take it"
        return False, f"{head}: {because(causes)}.", causes
    summary = f"{len(verdict.feasible):,} of {counted(len(snapshot.nodes), 'node')} can take it"
    if _BEYOND_US.search(complaint):
        return False, f"{summary} by the rules judged here, but the scheduler refuses it for another reason.", []
    return True, f"{summary}.", []


def _node_groups(cluster: Cluster, verdict: Verdict) -> list[NodeGroup]:
    """By zone, and within one those first that the fewest rules exclude."""
    found: dict[tuple[str, int], list[str]] = defaultdict(list)
    for mask, names in verdict.groups.items():
        for name in sorted(names):
            found[cluster.nodes.zone_of[name], mask].append(name)
    groups = [
        NodeGroup(zone=zone, nodes=names, excluded_by=list(members(mask))) for (zone, mask), names in found.items()
    ]
    return sorted(groups, key=lambda group: (not group.zone, group.zone, len(group.excluded_by), group.nodes[0]))
