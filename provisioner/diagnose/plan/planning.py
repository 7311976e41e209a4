"""Places the files' pods one after another, each in the cluster that those before it have left."""

from collections import Counter, deque

from msgspec.structs import replace

from provisioner.diagnose.explain.claims import explain_claim, predict_claim
from provisioner.diagnose.explain.reports import ClaimReport
from provisioner.diagnose.plan.reports import Plan, Replica, WorkloadPlan
from provisioner.diagnose.plan.workloads import Expanded, expand, to_plan
from provisioner.diagnose.reports import Cause
from provisioner.diagnose.scheduler.cluster import Cluster
from provisioner.diagnose.scheduler.storage import NOT_BOUND, claims_of
from provisioner.diagnose.scheduler.verdict import NOT_JUDGED, Verdict, because
from provisioner.diagnose.snapshot.snapshot import Key, key_of
from provisioner.diagnose.wording import counted, listed
from provisioner.kube.api.pods import Pod
from provisioner.kube.api.quantity import size_of
from provisioner.kube.api.types import Claim, Volume


def plan(cluster: Cluster) -> Plan:
    """Changes the cluster's snapshot into the one that would result."""
    given = to_plan(cluster.snapshot)
    workloads, planner = expand(cluster.snapshot, given), _Planner(cluster)
    for key in (key for workload in workloads for key in workload.surplus):
        cluster.pod_index.remove(key)
    runs = [_Run(workload) for workload in workloads]
    # A pod may need one that comes later in the files, so those that fail get another turn while any other succeeds.
    progress = True
    while progress:
        progress = False
        for run in runs:
            while run.waiting and planner.place(run):
                run.waiting.popleft()
                progress = True
    for run in runs:
        while run.waiting:
            planner.place(run)
            run.waiting.popleft()
    plans = [run.report() for run in runs]
    replicas = [replica for one in plans for replica in one.replicas]
    used = {(claim.namespace, claim.name) for one in replicas for claim in one.claims}
    claims = planner.lone_claims([key for kind, key, _ in given if kind == "PersistentVolumeClaim" and key not in used])
    ok = all(one.ok for one in replicas) and all(claim.ok for claim in claims)
    return Plan(ok=ok, summary=_summary(replicas, claims), workloads=plans, claims=claims, not_judged=NOT_JUDGED)


def _summary(replicas: list[Replica], claims: list[ClaimReport]) -> str:
    failed, stuck = sum(not one.ok for one in replicas), sum(not claim.ok for claim in claims)
    parts = []
    if replicas:
        parts.append(
            f"{failed or len(replicas):,} of {counted(len(replicas), 'pod')} {'cannot' if failed else 'can'} be placed."
        )
    if claims:
        parts.append(f"{counted(stuck or len(claims), 'claim')} without a pod would be {'stuck' if stuck else 'fine'}.")
    return " ".join(parts) or "The files hold no StatefulSet, Deployment, new pod or new claim."


def _with_reason(cause: Cause, claims: list[ClaimReport]) -> Cause:
    """The rule says only that an Immediate claim has no volume. The claim's report says why."""
    for claim in claims:
        if not claim.ok and cause.message == f"its claim {claim.name} {NOT_BOUND}":
            message = f"its claim {claim.name} gets no volume: {claim.summary.rstrip('.')}"
            return Cause(rule=cause.rule, message=message, way_out=claim.way_out)
    return cause


class _Run:
    """One workload's progress."""

    def __init__(self, workload: Expanded) -> None:
        self.workload = workload
        self.waiting = deque(enumerate(workload.pods, 1))
        self.replicas: dict[int, Replica] = {}
        self.in_zone: Counter[str] = Counter()
        self.on_node: Counter[str] = Counter()
        self.attached: dict[str, set[str]] = {}  # The nodes of each ReadWriteOnce claim's pods.

    def report(self) -> WorkloadPlan:
        workload, replicas = self.workload, list(self.replicas.values())
        warnings = [
            f"Claim {name} is ReadWriteOnce, but its pods are on {listed('node', nodes)}. Only one node can mount it."
            for name, nodes in self.attached.items()
            if len(nodes) > 1
        ]
        if workload.in_order and (first := next((one for one in replicas[:-1] if not one.ok), None)):
            warnings.append(f"Under OrderedReady, no replica after {first.name} is created until that one runs.")
        namespace, name = workload.key
        return WorkloadPlan(kind=workload.kind, namespace=namespace, name=name, replicas=replicas, warnings=warnings)


class _Planner:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._snapshot = cluster, cluster.snapshot
        self._made: dict[Key, ClaimReport] = {}

    def place(self, run: _Run) -> bool:
        """Tries the first pod that waits, and records the outcome."""
        (number, pod), cluster = run.waiting[0], self._cluster
        claims = [self._settle(claim) for claim in claims_of(self._snapshot, pod).values() if claim]
        verdict = Verdict(cluster, pod)
        subject = "it" if run.workload.kind == "Pod" else f"replica {number}"
        if not verdict.feasible:
            causes = [_with_reason(cause, claims) for cause in verdict.causes()]
            summary = f"{subject} has 0 possible nodes, because {because(causes)}"
            run.replicas[number] = Replica(
                name=pod.metadata.name, replica=number, ok=False, summary=summary, conflict=causes, claims=claims
            )
            return False
        node = self._choose(run, pod, verdict)
        claims = []
        for name, claim in claims_of(self._snapshot, pod).items():
            if claim:
                claims.append(self._settle(claim, node, verdict.storage.static[name].get(node)))
                if claim.spec.access_modes == ("ReadWriteOnce",):
                    run.attached.setdefault(name, set()).add(node)
        cluster.pod_index.remove(key_of(pod))
        cluster.pod_index.add(replace(pod, spec=replace(pod.spec, node_name=node)))
        zone, count = cluster.nodes.zone_of[node], len(verdict.feasible)
        run.in_zone[zone] += 1
        run.on_node[node] += 1
        run.replicas[number] = Replica(
            name=pod.metadata.name,
            replica=number,
            ok=all(claim.ok for claim in claims),
            summary=f"{subject} has {counted(count, 'possible node')}",
            node=node,
            zone=zone,
            possible_nodes=count,
            claims=claims,
        )
        return True

    def _choose(self, run: _Run, pod: Pod, verdict: Verdict) -> str:
        """Where it is now; else by preference, then spread as the scheduler's defaults do, then the emptiest node."""
        pod_index, zone_of, scores = self._cluster.pod_index, self._cluster.nodes.zone_of, verdict.scores
        if (present := pod_index.pods.get(key_of(pod))) and present.spec.node_name in verdict.feasible:
            return present.spec.node_name
        in_zone, on_node, load = run.in_zone.get, run.on_node.get, pod_index.load.get
        return min((-scores.get(n, 0), in_zone(zone_of[n], 0), on_node(n, 0), load(n, 0), n) for n in verdict.feasible)[
            -1
        ]

    def _settle(self, claim: Claim, node: str = "", static: Volume | None = None) -> ClaimReport:
        """Gives the claim its volume if it can have one by now. Without a node, only an Immediate claim can."""
        key = key_of(claim)
        if key in self._made:
            return self._made[key]
        report, volume = predict_claim(self._cluster, claim, claim.selected_node or node, static)
        if report.state in ("Provisioning", "Binding"):
            if report.state == "Provisioning":
                self._use_capacity(claim, report)
            # Of a volume that no CSI driver makes, nothing is known but that it will exist.
            volume = volume or Volume(replace(Volume().metadata, name="/".join(key)))
            self._snapshot.volumes[volume.metadata.name] = replace(
                volume, spec=replace(volume.spec, claim_ref=claim.reference)
            )
            self._snapshot.claims[key] = replace(claim, spec=replace(claim.spec, volume_name=volume.metadata.name))
            self._made[key] = report
        return report

    def _use_capacity(self, claim: Claim, report: ClaimReport) -> None:
        """The sidecar publishes what is left after each volume."""
        pools = self._cluster.pools(self._snapshot.classes[report.storage_class], claim.size) or {}
        if key := next((key for key, nodes in pools.items() if report.node in nodes), None):
            pool = self._snapshot.capacities[key]
            if pool.capacity is not None:
                left = max(size_of(pool.capacity) - claim.size, 0)
                self._snapshot.capacities[key] = replace(
                    pool, capacity=left, maximum_volume_size=min(left, pool.largest)
                )

    def lone_claims(self, keys: list[Key]) -> list[ClaimReport]:
        """The files' claims that no planned pod uses, but for those that a cluster has bound already."""
        claims = [claim for key in keys if (claim := self._snapshot.claims[key]).status.phase != "Bound"]
        reports = ((claim, self._settle(claim)) for claim in claims)
        return [explain_claim(self._cluster, c) if one.state == "WaitingForPod" else one for c, one in reports]
