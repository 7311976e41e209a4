"""Many objects at once: those that are stuck, grouped by cause.

A pod that waits for a stuck claim has that claim's cause, and a claim that waits for a stuck pod has that pod's. So one
fault makes one group, and each object is in exactly one.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from provisioner.diagnose import remedies
from provisioner.diagnose.explain import doubts, reported
from provisioner.diagnose.explain.claims import Diagnose, claim_report, explain_claim
from provisioner.diagnose.explain.pod_answer import explain_pod
from provisioner.diagnose.explain.pods import PodDiagnosis
from provisioner.diagnose.explain.reports import CauseGroup, Triage
from provisioner.diagnose.explain.snapshots import snapshot_doubts, snapshot_problem
from provisioner.diagnose.explain.volumes import explain_volume, volume_problem
from provisioner.diagnose.reports import Problem
from provisioner.diagnose.scheduler.cluster import Cluster
from provisioner.diagnose.scheduler.verdict import NOT_JUDGED
from provisioner.diagnose.state.cluster_state import ClusterState, Key, key_of
from provisioner.diagnose.state.manifests import Workload
from provisioner.diagnose.wording import counted
from provisioner.kube.api.pods import Pod, PodVolume
from provisioner.kube.api.selectors import matches
from provisioner.kube.api.types import Claim, Volume
from provisioner.volumes.drivers import driver_for
from provisioner.volumes.sources import VolumeSnapshot

POD, CLAIM, VOLUME, STATEFUL_SET = "Pod", "PersistentVolumeClaim", "PersistentVolume", "StatefulSet"
DEPLOYMENT, SNAPSHOT = "Deployment", "VolumeSnapshot"
_SHORT_NAMES = {POD: "pod", CLAIM: "pvc", VOLUME: "pv", STATEFUL_SET: "sts", DEPLOYMENT: "deploy", SNAPSHOT: "vs"}


class Subject(NamedTuple):
    kind: str
    obj: Any

    @property
    def title(self) -> str:
        return title(self.kind, key_of(self.obj))


class _Judged(NamedTuple):
    subject: Subject
    problem: Problem | None
    warnings: Sequence[str] = ()


def title(kind: str, key: Key) -> str:
    """`pvc/NAMESPACE/NAME` or `pv/NAME`, which `explain` also takes as an operand."""
    namespace, name = key
    return "/".join([_SHORT_NAMES[kind], name] if kind == VOLUME else [_SHORT_NAMES[kind], namespace, name])


class Scope(NamedTuple):
    claims: list[Claim]
    volumes: list[Volume]
    pods: list[Pod]
    stateful_sets: list[Workload]
    deployments: list[Workload]
    snapshots: list[VolumeSnapshot]


def scope_of(state: ClusterState, namespace: str | None) -> Scope:
    """Every claim and PV, and all that has volumes. A namespace has the PVs whose claim is or was in it."""

    def within(kind: str) -> Iterator[Any]:
        return (obj for obj in state.tables[kind].values() if namespace in (None, obj.metadata.namespace))

    volumes = [
        volume
        for volume in state.volumes.values()
        if namespace in (None, volume.spec.claim_ref.namespace if volume.spec.claim_ref else "")
    ]
    stateful_sets = [workload for workload in within(STATEFUL_SET) if workload.spec.volume_claim_templates]
    deployments = [one for one in within(DEPLOYMENT) if _has_volumes(Pod(one.metadata, one.spec.template.spec))]
    pods = list(filter(_has_volumes, within(POD)))
    return Scope(list(within(CLAIM)), volumes, pods, stateful_sets, deployments, list(within(SNAPSHOT)))


def triage(cluster: Cluster, namespace: str | None = None) -> Triage:
    state = cluster.state
    claims, volumes, pods, workloads, deployments, snapshots = scope_of(state, namespace)
    pod_problems: dict[Key, Problem | None] = {}

    def diagnose(cluster: Cluster, pod: Pod) -> PodDiagnosis:
        diagnosis = PodDiagnosis(cluster, pod)
        pod_problems[key_of(pod)] = diagnosis.problem
        return diagnosis

    judged = [
        *(_judge_claim(cluster, claim, diagnose) for claim in claims),
        *(_judge_volume(cluster, volume) for volume in volumes),
        *(_judge_pod(cluster, pod, pod_problems) for pod in pods),
        *(_judge_stateful_set(cluster, workload) for workload in workloads),
        *(_Judged(Subject(DEPLOYMENT, workload), _refused_pods(workload)) for workload in deployments),
        *(_judge_snapshot(cluster, snapshot) for snapshot in snapshots),
    ]
    groups = _grouped((one.subject.title, one.problem) for one in judged if one.problem)
    warnings = [f"{one.subject.title}: {text}" for one in judged if not one.problem for text in one.warnings]
    if not groups:
        warnings += [text for workload in workloads for text in doubts.of_stateful_set(cluster, workload)]
        warnings += [text for workload in deployments for text in doubts.of_deployment(workload)]
        warnings += dict.fromkeys(doubts.of_others(cluster, namespace))
        warnings += [problem.summary for problem in cluster.evidence.dead_sidecars().values()]
    scope = (
        f"{counted(len(claims), 'claim')}, {counted(len(volumes), 'PV')} and {counted(len(pods), 'pod')} with volumes"
    )
    others = [counted(len(found), kind) for kind, found in ((DEPLOYMENT, deployments), (SNAPSHOT, snapshots)) if found]
    summary = _summary(groups, ", and ".join([scope, *others]))
    pending = sum(claim.status.phase in ("", "Pending") for claim in claims) + sum(not pod.started for pod in pods)
    if pending and not groups:
        summary += f" But {pending:,} of them {'is' if pending == 1 else 'are'} still Pending."
    unseen = doubts.of_input(state, namespace or "", (CLAIM, VOLUME, POD, "Node", "CSINode"))
    summary = " ".join([summary, *unseen])
    not_judged = NOT_JUDGED if any(not pod.spec.node_name for pod in pods) else []
    confirmed = bool(claims or volumes or pods) and not (groups or pending or unseen or warnings)
    return Triage(
        ok=not groups, confirmed=confirmed, summary=summary, groups=groups, warnings=warnings, not_judged=not_judged
    )


def _judge_claim(cluster: Cluster, claim: Claim, diagnose: Diagnose) -> _Judged:
    report = claim_report(cluster, claim, diagnose)
    return _Judged(Subject(CLAIM, claim), report.problem, report.warnings)


def _judge_volume(cluster: Cluster, volume: Volume) -> _Judged:
    return _Judged(Subject(VOLUME, volume), volume_problem(cluster, volume), doubts.of_volume(cluster, volume))


def _judge_pod(cluster: Cluster, pod: Pod, known: dict[Key, Problem | None]) -> _Judged:
    """`known` has the pods that were judged for the sake of their claims."""
    problem = known[key_of(pod)] if key_of(pod) in known else PodDiagnosis(cluster, pod).problem
    return _Judged(Subject(POD, pod), problem, doubts.of_pod(cluster, pod) if pod.started else [])


def _judge_stateful_set(cluster: Cluster, workload: Workload) -> _Judged:
    """If a quota or a policy refuses a StatefulSet's claim, neither the claim nor the pod is there to be judged."""
    has_warning = cluster.evidence.warnings_of(STATEFUL_SET, workload.metadata)
    return _Judged(Subject(STATEFUL_SET, workload), _missing_pod(cluster, workload) if has_warning else None)


def _judge_snapshot(cluster: Cluster, snapshot: VolumeSnapshot) -> _Judged:
    return _Judged(Subject(SNAPSHOT, snapshot), snapshot_problem(cluster, snapshot), snapshot_doubts(snapshot))


def _refused_pods(deployment: Workload) -> Problem | None:
    for one in deployment.status.conditions if deployment.status else ():
        if (one.type, one.status) == ("ReplicaFailure", "True"):
            without_pod = one.message.rpartition("forbidden: ")[2]
            return Problem(
                f"Its pods cannot be created: {reported.quoted(one.message)}.",
                reported.remedy_for(one.message, "Correct what that message names."),
                f"The Deployment's pods cannot be created: {reported.quoted(without_pod)}.",
            )
    return None


def explain_named(cluster: Cluster, subjects: Sequence[Subject]) -> Triage:
    """A workload stands for its pods and claims, and is itself stuck if it lacks a pod."""
    parts = {part.title: part for subject in subjects for part in _parts_of(cluster.state, subject)}
    report = Triage(ok=True, confirmed=False, summary="", groups=[])
    problems: dict[str, Problem | None] = {}
    for name, (kind, obj) in parts.items():
        if kind == POD:
            report.pods.append(explain_pod(cluster, obj))
            problems[name] = report.pods[-1].problem
        elif kind == CLAIM:
            report.claims.append(explain_claim(cluster, obj))
            problems[name] = report.claims[-1].problem
        elif kind == VOLUME:
            report.volumes.append(explain_volume(cluster, obj))
            problems[name] = report.volumes[-1].problem
        elif kind == SNAPSHOT:
            problems[name] = snapshot_problem(cluster, obj)
            report.warnings += [] if problems[name] else snapshot_doubts(obj)
        elif kind == DEPLOYMENT:
            problems[name] = _refused_pods(obj)
            report.warnings += [] if problems[name] else doubts.of_deployment(obj)
        else:
            problems[name] = _missing_pod(cluster, obj)
            report.warnings += [] if problems[name] else doubts.of_stateful_set(cluster, obj)
    report.groups = _grouped((name, problem) for name, problem in problems.items() if problem)
    report.ok = not report.groups
    each = [*report.pods, *report.claims, *report.volumes]
    report.warnings = list(dict.fromkeys([*report.warnings, *(warning for one in each for warning in one.warnings)]))
    has_evidence = bool(each) or all(subject.kind == SNAPSHOT for subject in subjects)
    report.confirmed = report.ok and has_evidence and all(one.confirmed for one in each) and not report.warnings
    report.not_judged = NOT_JUDGED if any(pod.not_judged for pod in report.pods) else []
    report.summary = _summary(report.groups, counted(len(parts), "object"))
    return report


def _has_volumes(pod: Pod) -> bool:
    for volume in pod.spec.volumes:
        # Nearly all volumes are tokens and ConfigMaps, of which the model keeps only the name.
        if volume != PodVolume(name=volume.name) and (
            pod.claim_name(volume) or driver_for(volume) or volume.removed_plugin
        ):
            return True
    return False


def _grouped(problems: Iterable[tuple[str, Problem]]) -> list[CauseGroup]:
    """The largest group first."""
    by_cause: dict[str, dict[str, Problem]] = defaultdict(dict)
    for name, problem in problems:
        by_cause[problem.cause][name] = problem
    groups = []
    for cause, members in by_cause.items():
        # The remedy that is shown must be safe for all, so it is one that sets Retain, if any does.
        first, example = max(members.items(), key=lambda member: remedies.has_retain_step(member[1].remedy))
        # A remedy that names an object holds for the others with their own names.
        is_shared = all(problem.remedy == example.remedy for problem in members.values())
        remedy = example.remedy if is_shared else f"For {first}, and likewise for the others: {example.remedy}"
        groups.append(
            CauseGroup(
                cause=cause, remedy=remedy, objects=list(dict.fromkeys([first, *members])), example=example.summary
            )
        )
    return sorted(groups, key=lambda group: (-len(group.objects), group.cause))


def _summary(groups: list[CauseGroup], scope: str) -> str:
    stuck = sum(len(group.objects) for group in groups)
    if not stuck:
        return f"Of {scope}, none is stuck."
    return f"Of {scope}, {stuck:,} {'is' if stuck == 1 else 'are'} stuck, with {counted(len(groups), 'cause')}."


def _parts_of(state: ClusterState, subject: Subject) -> Iterator[Subject]:
    yield subject
    if subject.kind == DEPLOYMENT:
        yield from _parts_of_deployment(state, subject.obj)
    if subject.kind != STATEFUL_SET:
        return
    workload: Workload = subject.obj
    stem = workload.metadata.name
    for pod in _numbered(state.pods, workload, stem).values():
        yield Subject(POD, pod)
    for template in workload.spec.volume_claim_templates:
        for ordinal, claim in _numbered(state.claims, workload, f"{template.metadata.name}-{stem}").items():
            if ordinal in _ordinals(workload):
                yield Subject(CLAIM, claim)


def _parts_of_deployment(state: ClusterState, workload: Workload) -> Iterator[Subject]:
    namespace = workload.metadata.namespace
    for pod in state.pods.values():
        if pod.metadata.namespace == namespace and matches(workload.spec.selector, pod.metadata.labels):
            yield Subject(POD, pod)
    for source in filter(None, (volume.persistent_volume_claim for volume in workload.spec.template.spec.volumes)):
        if claim := state.claims.get((namespace, source.claim_name)):
            yield Subject(CLAIM, claim)


def _ordinals(workload: Workload) -> range:
    return range(workload.spec.ordinals.start, workload.spec.ordinals.start + workload.spec.replicas)


def _numbered(table: dict[Key, Any], workload: Workload, stem: str) -> dict[int, Any]:
    """The objects called STEM-N in the workload's namespace, by N."""
    found = {}
    for (namespace, name), obj in table.items():
        own_stem, _, ordinal = name.rpartition("-")
        if (namespace, own_stem) == (workload.metadata.namespace, stem) and ordinal.isdecimal() and len(ordinal) < 12:
            found[int(ordinal)] = obj
    return dict(sorted(found.items()))


def _missing_pod(cluster: Cluster, workload: Workload) -> Problem | None:
    state = cluster.state
    stem = workload.metadata.name
    namespace = workload.metadata.namespace
    missing = next(
        (ordinal for ordinal in _ordinals(workload) if (namespace, f"{stem}-{ordinal}") not in state.pods), None
    )
    if missing is None or ("Pod" in state.unread and not state.knows("Pod", namespace)):
        return None
    subject = f"Its pod {stem}-{missing} {state.absent('Pod')}"
    before = state.pods.get((namespace, f"{stem}-{missing - 1}"))
    if before and workload.spec.pod_management_policy == "OrderedReady":
        problem = PodDiagnosis(cluster, before).problem
        if problem:
            return problem._replace(summary=f"{subject}, and is not created until {before.metadata.name} is ready.")
        if before.status.phase != "Running":
            return None
    for event in cluster.evidence.warnings_of(STATEFUL_SET, workload.metadata):
        claims = [f"{template.metadata.name}-{stem}-{missing}" for template in workload.spec.volume_claim_templates]
        own_names = [stem, f"{stem}-{missing}", *claims]
        problem = reported.from_event(event, own_names, "Correct what that message names.")
        return problem._replace(summary=f"{subject}. {problem.summary}")
    remedy = (
        "Under OrderedReady, check that the pod before it is ready. Otherwise see the StatefulSet's events. "
        "For a StatefulSet that is not applied yet, use `csi-provisioner plan`."
    )
    return Problem(f"{subject}.", remedy, f"A pod of the StatefulSet {state.absent('Pod')}.")
