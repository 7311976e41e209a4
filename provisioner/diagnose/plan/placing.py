"""Places the files' pods one after another, each in the cluster that those before it have left."""

from collections import Counter, deque
from typing import NamedTuple

from msgspec.structs import replace

from provisioner.diagnose.explain.claims import claim_report, explain_claim
from provisioner.diagnose.explain.placement import RuleConflict, autoscaler_hint, conflict_of, danger_warning
from provisioner.diagnose.explain.pods import PodDiagnosis
from provisioner.diagnose.explain.prediction import predict_claim, source_warnings
from provisioner.diagnose.explain.repairs import repair_problem
from provisioner.diagnose.explain.reported import quoted
from provisioner.diagnose.explain.reports import ClaimReport
from provisioner.diagnose.plan.reports import Replica, WorkloadPlan
from provisioner.diagnose.plan.surprises import left_behind
from provisioner.diagnose.plan.workloads import Expanded
from provisioner.diagnose.reports import Cause
from provisioner.diagnose.scheduler.cluster import Cluster
from provisioner.diagnose.scheduler.nodes.index import Nodes
from provisioner.diagnose.scheduler.nodes.node_set import Levels, NodeSet
from provisioner.diagnose.scheduler.verdict import Verdict
from provisioner.diagnose.scheduler.volumes.binding import claims_of
from provisioner.diagnose.scheduler.volumes.risks import READ_WRITE_ONCE, is_attached_to_one_node
from provisioner.diagnose.state.cluster_state import Key, key_of
from provisioner.diagnose.wording import counted, listed
from provisioner.kube.api.pods import DEFAULT_SCHEDULER, Pod
from provisioner.kube.api.selectors import Selector
from provisioner.kube.api.types import Claim, Meta, Volume


class Placement(NamedTuple):
    workloads: list[WorkloadPlan]
    lone_claims: list[ClaimReport]


def place(cluster: Cluster, workloads: list[Expanded], claims: list[Key]) -> Placement:
    """Changes the cluster's state into the one that would result. Of `claims`, those that no pod uses are reported."""
    runs = [_Run(workload, cluster.nodes) for workload in workloads]
    planner = _Planner(cluster)
    planner.place_all(runs)
    reports = [run.report() for run in runs]
    used = {(claim.namespace, claim.name) for one in reports for replica in one.replicas for claim in replica.claims}
    return Placement(reports, planner.lone_claims([key for key in claims if key not in used]))


class _Run:
    """One workload's progress."""

    def __init__(self, workload: Expanded, nodes: Nodes) -> None:
        self.workload = workload
        self.waiting = deque(enumerate(workload.pods, 1))
        self.replicas: dict[int, Replica] = {}
        self.warnings: dict[str, str] = {}  # By subject. What holds for one replica is not repeated for the next.
        self._nodes = nodes
        self._in_zone: Counter[str] = Counter()
        self._on_node: Counter[str] = Counter()
        self._zone_levels = Levels({0: nodes.all})
        self._node_levels = Levels({0: nodes.all})

    def emptiest(self, among: NodeSet) -> NodeSet:
        """The nodes with the fewest of this workload's pods, in the zones with the fewest."""
        return self._node_levels.lowest(self._zone_levels.lowest(among))

    def count(self, node: str) -> None:
        zone = self._nodes.zone_of[node]
        self._zone_levels.move(self._nodes.zones[zone], self._in_zone[zone], self._in_zone[zone] + 1)
        self._node_levels.move(self._nodes.only(node), self._on_node[node], self._on_node[node] + 1)
        self._in_zone[zone] += 1
        self._on_node[node] += 1

    def subject(self, number: int) -> str:
        return "it" if self.workload.kind == "Pod" else f"replica {number}"

    def report(self) -> WorkloadPlan:
        replicas = list(self.replicas.values())
        warnings = list(self.warnings.values())
        first_failed = next((replica for replica in replicas[:-1] if not replica.ok), None)
        if self.workload.in_order and first_failed:
            warnings.append(f"Under OrderedReady, no replica after {first_failed.name} is created until that one runs.")
        namespace, name = self.workload.key
        return WorkloadPlan(
            kind=self.workload.kind, namespace=namespace, name=name, replicas=replicas, warnings=warnings
        )


class _Planner:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._state = cluster.state
        self._settled: dict[Key, ClaimReport] = {}  # The claims that the plan has given a volume.

    def place_all(self, runs: list[_Run]) -> None:
        for run in runs:
            for key in run.workload.surplus:
                self._cluster.evict(key)
        # A pod may need one that comes later in the files, so one that fails gets more turns while others succeed.
        progress = True
        while progress:
            progress = False
            for run in runs:
                while run.waiting and self._place_next(run):
                    run.waiting.popleft()
                    progress = True
        for run in runs:
            while run.waiting:
                self._place_next(run)
                run.waiting.popleft()
            if hint := autoscaler_hint(self._cluster, _first_conflict(run)):
                run.warnings["autoscaler"] = hint

    def lone_claims(self, keys: list[Key]) -> list[ClaimReport]:
        """The files' claims that no planned pod uses, but for those that a cluster has bound already."""
        reports = []
        for key in keys:
            claim = self._state.claims[key]
            if claim.status.phase != "Bound":
                report = self._settle(claim)
                reports.append(explain_claim(self._cluster, claim) if report.state == "WaitingForPod" else report)
        return reports

    def _place_next(self, run: _Run) -> bool:
        """Tries the first pod that waits, records the outcome, and returns whether the pod got a node."""
        number, pod = run.waiting[0]
        predecessor = self._cluster.evict(key_of(pod))
        claims = {name: self._settle(claim) for name, claim in claims_of(self._state, pod).items() if claim}
        verdict = Verdict(self._cluster, pod)
        if conflict := self._held_by_repair(verdict) or conflict_of(pod, verdict, claims):
            if predecessor:
                self._cluster.place(predecessor)
            run.replicas[number] = _unplaced(run, number, pod, conflict, list(claims.values()))
            return False
        node = self._choose(run, verdict, predecessor)
        # The scheduler spreads a workload's pods, whether or not they can share their volume.
        causes = [
            Cause(rule=rule.kind, message=rule.words(rule.excluded), remedy=rule.remedy)
            for rule in verdict.risks
            if rule.kind == READ_WRITE_ONCE and node in rule.excluded
        ]
        self._warn_of_scheduler(run, pod)
        self._warn_of_place(run, pod, verdict, claims)
        free_volumes = {name: verdict.storage.free_volume(name, node) for name in claims}
        reports = [
            self._settle(claim, node, free_volumes[name]) for name, claim in verdict.storage.claims.items() if claim
        ]
        self._warn_of_updates(run, pod, verdict)
        if not causes:  # A pod that cannot mount the volume must not pass for one that holds it.
            self._cluster.place(replace(pod, spec=replace(pod.spec, node_name=node)))
        run.count(node)
        summary = f"{run.subject(number)} has {counted(len(verdict.usable), 'possible node')}"
        if causes:
            summary = f"{run.subject(number)} cannot start on the node that the scheduler prefers: {causes[0].message}"
        run.replicas[number] = Replica(
            name=pod.metadata.name,
            replica=number,
            ok=not causes and all(report.ok for report in reports),
            summary=summary,
            node=node,
            zone=self._cluster.nodes.zone_of[node],
            possible_nodes=len(verdict.usable),
            conflict=causes,
            claims=reports,
        )
        return True

    def _held_by_repair(self, verdict: Verdict) -> RuleConflict | None:
        """A PV that is being moved admits no node, and its affinity says nothing of where it will be."""
        for claim in filter(None, verdict.storage.claims.values()):
            if problem := repair_problem(claim, self._state.volumes.get(claim.spec.volume_name)):
                clause = f"a move, rebind or conversion of claim {claim.metadata.name} has not ended"
                return RuleConflict([Cause(rule="repair", message=clause, remedy=problem.remedy)], problem.cause)
        return None

    def _choose(self, run: _Run, verdict: Verdict, predecessor: Pod | None) -> str:
        """Where it is now; else by preference, then spread as the scheduler's defaults do, then the emptiest node."""
        if predecessor and predecessor.spec.node_name in verdict.usable:
            return predecessor.spec.node_name
        choices = verdict.feasible
        for rule in verdict.risks:
            if rule.certain and rule.kind != READ_WRITE_ONCE:
                choices -= rule.excluded
        return self._cluster.pod_index.load.lowest(run.emptiest(verdict.best_of(choices))).first

    def _warn_of_scheduler(self, run: _Run, pod: Pod) -> None:
        """Of what may keep a real scheduler from doing as the plan does."""
        if (scheduler := pod.spec.scheduler_name) != DEFAULT_SCHEDULER:
            run.warnings["scheduler"] = (
                f"Its pods are for the scheduler {scheduler}. These are the default one's rules."
            )
        if gates := [gate.name for gate in pod.spec.scheduling_gates]:
            run.warnings["gates"] = f"Its pods are not placed while they have the scheduling {listed('gate', gates)}."
        existing = self._state.pods.get(key_of(pod))
        if existing and (complaint := PodDiagnosis(self._cluster, existing).complaint):
            run.warnings["refused"] = f"The scheduler last said of pod {pod.metadata.name}: {quoted(complaint)}."

    def _warn_of_place(self, run: _Run, pod: Pod, verdict: Verdict, claims: dict[str, ClaimReport]) -> None:
        """Of what goes well here only because the plan chooses well."""
        for rule, met in verdict.dangers():
            if rule.gist not in run.warnings:
                run.warnings[rule.gist] = danger_warning(rule, met)
        immediate = [one for one in claims.values() if one.request and not one.node]
        immediate = [one for one in immediate if f"class {one.storage_class}" not in run.warnings]
        if not immediate:
            return
        nodes = self._cluster.nodes
        own_rules = (rule for rule in verdict.rules if rule.kind not in ("volumeAffinity", "volumeZone"))
        possible = nodes.all - nodes.union(rule.excluded for rule in own_rules)
        for report in immediate if possible != nodes.all else ():
            wanted = report.request.get("accessibilityRequirements", {}) if report.request else {}
            places = wanted.get("requisite", ())
            if any(possible.isdisjoint(nodes.matching(Selector(one["segments"]))) for one in places):
                run.warnings[f"class {report.storage_class}"] = (
                    f"Class {report.storage_class} binds immediately, so the driver may make a volume where its pod "
                    "cannot run. Use a class with volumeBindingMode: WaitForFirstConsumer."
                )

    def _warn_of_updates(self, run: _Run, pod: Pod, verdict: Verdict) -> None:
        if not run.workload.surges:
            return
        for source in filter(None, (volume.persistent_volume_claim for volume in pod.spec.volumes)):
            claim = self._state.claims.get((pod.metadata.namespace, source.claim_name))
            volume = self._state.volumes.get(claim.spec.volume_name) if claim else None
            if claim and "ReadWriteOncePod" in claim.spec.access_modes:
                danger = "ReadWriteOncePod, so a rolling update hangs"
            elif volume and self._could_move(volume, verdict):
                danger = "ReadWriteOnce, so a rolling update hangs if the new pod gets another node than the old one"
            else:
                continue
            run.warnings[f"update {source.claim_name}"] = (
                f"Claim {source.claim_name} is {danger}. Give the Deployment the strategy Recreate."
            )

    def _could_move(self, volume: Volume, verdict: Verdict) -> bool:
        """Whether the volume serves one node at a time, while the pod's successor could get another."""
        nodes, reaching = self._cluster.nodes, self._cluster.reaching(volume)
        has_choice = len(verdict.feasible) > 1 and len(reaching) > 1
        if not volume.metadata.uid and reaching in nodes.zones.values():
            # A new volume could as well be made in a zone that has more nodes than the one that the plan chose.
            has_choice = any(len(verdict.feasible & zone) > 1 for zone in nodes.zones.values())
        return has_choice and is_attached_to_one_node(self._cluster, volume)

    def _warn_of_trouble(self, claim: Claim, report: ClaimReport) -> None:
        """Of what `explain` finds with a claim that exists, such as a resize that hangs."""
        judged = claim_report(self._cluster, claim)
        trouble = [] if judged.ok else [f"Claim {report.name}: {judged.summary} {judged.remedy}"]
        report.warnings = list(dict.fromkeys([*report.warnings, *trouble, *judged.warnings]))

    def _settle(self, claim: Claim, node: str = "", free_volume: Volume | None = None) -> ClaimReport:
        """Gives the claim its volume if it can have one by now. Without a node, only an Immediate claim can."""
        key = key_of(claim)
        if key in self._settled:
            return self._settled[key]
        report, volume = predict_claim(self._cluster, claim, claim.selected_node or node, free_volume)
        if report.request and (problem := self._cluster.evidence.sidecar_problem(report.driver)):
            report.warnings.append(f"{problem.summary} {problem.remedy}")
        if report.state == "Provisioning" and not (claim.spec.data_source or claim.spec.data_source_ref):
            report.warnings += left_behind(self._cluster, claim)
        if report.state == "Bound" and claim.status.phase == "Bound" and claim.metadata.uid:
            self._warn_of_trouble(claim, report)
        if report.request and claim.selected_node:
            report.warnings += source_warnings(self._cluster, claim, self._cluster.nodes.named([claim.selected_node]))
        if report.state == "Provisioning" and self._cluster.capacities.counts_for(
            self._state.classes[report.storage_class]
        ):
            self._cluster.capacities.use(report.storage_class, report.node, claim.size)
        if report.state in ("Provisioning", "Binding"):
            # Of a volume that no CSI driver makes, nothing is known but that it will exist.
            self._cluster.bind(claim, volume or Volume(Meta(name="/".join(key))))
            self._settled[key] = report
        return report


def _unplaced(run: _Run, number: int, pod: Pod, conflict: RuleConflict, claims: list[ClaimReport]) -> Replica:
    summary = f"{run.subject(number)} has 0 possible nodes, because {conflict.because}"
    return Replica(
        name=pod.metadata.name, replica=number, ok=False, summary=summary, conflict=conflict.causes, claims=claims
    )


def _first_conflict(run: _Run) -> list[Cause]:
    return next((replica.conflict for replica in run.replicas.values() if replica.conflict), [])
