"""All rules together: where one pod can go, and why nowhere."""

from functools import cached_property

from provisioner.diagnose.reports import Cause
from provisioner.diagnose.scheduler import conflict, pod_rules, ranking, rules
from provisioner.diagnose.scheduler.cluster import Cluster
from provisioner.diagnose.scheduler.nodes import Names
from provisioner.diagnose.scheduler.rules import Rule
from provisioner.diagnose.scheduler.storage import Storage
from provisioner.kube.api.pods import Pod
from provisioner.kube.api.selectors import Selector

NOT_JUDGED = [
    "CPU, memory and other resources",
    "host ports",
    "limits on attached volumes",
    "ReadWriteOnce volumes in use on another node",
    "preemption",
    "defaults from admission or a scheduler's configuration",
]


class Verdict:
    def __init__(self, cluster: Cluster, pod: Pod) -> None:
        self._cluster, self._pod = cluster, pod
        self.storage = Storage(cluster, pod)
        # Two claims of one class give the same rule twice.
        biting = (rule for rule in self._rules() if rule.excluded)
        distinct = {(rule.kind, rule.words(rule.excluded), frozenset(rule.excluded)): rule for rule in biting}
        self.rules = sorted(distinct.values(), key=lambda rule: not rule.confines)
        self.feasible: Names = cluster.nodes.all.difference(*(rule.excluded for rule in self.rules))

    def _rules(self) -> list[Rule]:
        nodes, pod = self._cluster.nodes, self._pod
        found = list(rules.name_rule(nodes, pod))
        if pod.spec.node_name and pod.status.phase not in ("", "Pending"):
            return found
        found += self.storage.rules
        # The kubelet checks labels when it admits a pod that named its node, and knows nothing of other pods' terms.
        found += [*rules.label_rules(nodes, pod), *rules.taint_rules(nodes, pod)]
        if not pod.spec.node_name:
            self._note_blind_terms()
            for family in (pod_rules.affinity_rules, pod_rules.anti_affinity_rules, pod_rules.spread_rules):
                found += family(nodes, self._cluster.pod_index, pod)
        return found

    def _note_blind_terms(self) -> None:
        """Terms that quietly match less than their author meant."""
        snapshot, nodes, affinity = self._cluster.snapshot, self._cluster.nodes, self._pod.spec.affinity
        for term in affinity.pod_anti_affinity.required:
            if nodes.all and not nodes.having(term.topology_key):
                snapshot.note(f"No node has the label {term.topology_key!r}, so anti-affinity by it excludes nothing.")
        for term in (*affinity.pod_affinity.required, *affinity.pod_anti_affinity.required):
            if term.namespace_selector not in (None, Selector()) and not snapshot.live and not snapshot.namespaces:
                snapshot.note("The files hold no Namespace, so a namespaceSelector sees only the namespaces' names.")

    @cached_property
    def groups(self) -> dict[int, Names]:
        return conflict.signatures(self._cluster.nodes.all, self.rules)

    @cached_property
    def scores(self) -> dict[str, int]:
        return ranking.scores(self._cluster.nodes, self._cluster.pod_index, self._pod, self.feasible)

    def best_node(self) -> str:
        return min(self.feasible, key=lambda name: (-self.scores.get(name, 0), name), default="")

    def causes(self) -> list[Cause]:
        """The smallest set of rules that leaves no node. Empty if some node is left."""
        snapshot = self._cluster.snapshot
        if self.feasible:
            return []
        if not snapshot.nodes:
            if snapshot.live:
                return [Cause(rule="nodes", message="the cluster has no nodes", way_out="Add a node.")]
            way_out = (
                "Add the output of `kubectl get nodes,csinodes -o yaml` with -f, or give --kubeconfig or --context."
            )
            return [Cause(rule="nodes", message="the files hold no Node", way_out=way_out)]
        chosen = [self.rules[number] for number in conflict.smallest_conflict(list(self.groups))]
        clauses = conflict.tell(self._cluster.nodes.all, chosen)
        return [
            Cause(rule=r.kind, message=clause, way_out=r.way_out) for r, clause in zip(chosen, clauses, strict=True)
        ]


def because(causes: list[Cause]) -> str:
    return "; ".join(cause.message for cause in causes)
