"""All rules together: where one pod can go, and why nowhere.

`rules` leave the `feasible` nodes. `risks` are what Kubernetes finds out only after it has placed the pod; the certain
ones leave the `usable` nodes. A pod that has no node must not be in the cluster's pod index while it is judged.
"""

from collections.abc import Iterator
from functools import cached_property

from provisioner.diagnose.scheduler import conflict, rules
from provisioner.diagnose.scheduler.cluster import Cluster
from provisioner.diagnose.scheduler.nodes.node_set import Levels, NodeSet
from provisioner.diagnose.scheduler.pods import ranking
from provisioner.diagnose.scheduler.pods import rules as pod_rules
from provisioner.diagnose.scheduler.rules import Rule, confining
from provisioner.diagnose.scheduler.volumes.risks import risks
from provisioner.diagnose.scheduler.volumes.rules import Storage
from provisioner.kube.api.pods import Pod
from provisioner.kube.api.selectors import Selector

NOT_JUDGED = [
    "CPU, memory and other resources",
    "host ports",
    "preemption",
    "what the driver accepts",
    "defaults from admission or a scheduler's configuration",
]


class Verdict:
    def __init__(self, cluster: Cluster, pod: Pod) -> None:
        self._cluster = cluster
        self._pod = pod
        nodes = cluster.nodes
        self.storage = Storage(cluster, pod)
        has_started = bool(pod.spec.node_name) and pod.started
        found = rules.name_rule(nodes, pod) if has_started else self._rules()
        self.rules = sorted((rule for rule in found if rule.excluded), key=lambda rule: not rule.confines)
        self.risks = [] if has_started else [rule for rule in risks(cluster, pod, self.storage) if rule.excluded]
        self.feasible = nodes.all - nodes.union(rule.excluded for rule in self.rules)
        self.usable = self.feasible - nodes.union(rule.excluded for rule in self.risks if rule.certain)

    def _rules(self) -> Iterator[Rule]:
        nodes, pod = self._cluster.nodes, self._pod
        yield from rules.name_rule(nodes, pod)
        yield from self.storage.rules
        yield from self._cluster.limits.rules(pod)
        # The kubelet checks labels when it admits a pod that named its node, and knows nothing of other pods' terms.
        yield from rules.label_rules(nodes, pod)
        yield from rules.taint_rules(nodes, pod)
        if not pod.spec.node_name:
            self._note_blind_terms()
            for family in (pod_rules.affinity_rules, pod_rules.anti_affinity_rules, pod_rules.spread_rules):
                yield from family(nodes, self._cluster.pod_index, pod)

    def _note_blind_terms(self) -> None:
        """Terms that quietly match less than their author meant."""
        state, nodes = self._cluster.state, self._cluster.nodes
        affinity = self._pod.spec.affinity
        for term in affinity.pod_anti_affinity.required:
            if nodes.all and not nodes.having(term.topology_key):
                state.note(f"No node has the label {term.topology_key!r}, so anti-affinity by it excludes nothing.")
        for term in (*affinity.pod_affinity.required, *affinity.pod_anti_affinity.required):
            if term.namespace_selector not in (None, Selector()) and not state.live and not state.namespaces:
                state.note("The files hold no Namespace, so a namespaceSelector sees only the namespaces' names.")

    @cached_property
    def scores(self) -> Levels:
        return ranking.scores(self._cluster.nodes, self._cluster.pod_index, self._pod, self.feasible)

    def best_of(self, among: NodeSet) -> NodeSet:
        """Those with the highest score."""
        return self.scores.mapped(lambda score: -score).lowest(among)

    @property
    def best_node(self) -> str:
        return self.best_of(self.usable).first

    def dangers(self) -> Iterator[tuple[Rule, NodeSet]]:
        """The rules and risks that the scheduler does not check, each with the nodes on which it may run into one."""
        nodes = self._cluster.nodes
        unchecked = [rule for rule in self.rules if not rule.scheduler_checks]
        choices = nodes.all - nodes.union(rule.excluded for rule in self.rules if rule.scheduler_checks)
        for rule in (*unchecked, *self.risks):
            if met := rule.excluded & choices:
                yield rule, met

    def conflict(self) -> list[tuple[Rule, str]]:
        """The smallest set of rules that leaves no usable node, each with its clause. Empty if some node is left."""
        everything = self._cluster.nodes.all
        if self.usable:
            return []
        if not everything:
            rule = self._no_nodes()
            return [(rule, rule.gist)]
        candidates = self.rules + [rule for rule in self.risks if rule.certain and self.feasible]
        masks = list(conflict.signatures(everything, candidates))
        chosen = [candidates[number] for number in conflict.smallest_conflict(masks)]
        return list(zip(chosen, conflict.clauses(everything, chosen), strict=True))

    def _no_nodes(self) -> Rule:
        nothing = self._cluster.nodes.none
        if self._cluster.state.live:
            return confining("nodes", nothing, "the cluster has no nodes", "Add a node.")
        remedy = "Add the output of `kubectl get nodes,csinodes -o yaml` with -f, or give --kubeconfig or --context."
        return confining("nodes", nothing, "the files hold no Node", remedy)
