"""The plan as a whole: whether the manifests would be accepted, and then whether their pods and claims would work."""

from provisioner.diagnose.explain.reports import ClaimReport
from provisioner.diagnose.plan import admission, quotas
from provisioner.diagnose.plan.outcomes import add_outcomes
from provisioner.diagnose.plan.placing import place
from provisioner.diagnose.plan.reports import ObjectPlan, Plan, Replica
from provisioner.diagnose.plan.surprises import shared_disks, warnings_about
from provisioner.diagnose.plan.workloads import Expanded, expand, kinds_left_out, to_plan
from provisioner.diagnose.scheduler.cluster import Cluster
from provisioner.diagnose.scheduler.verdict import NOT_JUDGED
from provisioner.diagnose.scheduler.volumes.binding import claims_of
from provisioner.diagnose.state.cluster_state import ClusterState, Manifest
from provisioner.diagnose.wording import counted, listed
from provisioner.kube.api.types import Claim

_WITHOUT_SERVER = "admission policies, and what only the API server validates"


def plan(cluster: Cluster, manifests: list[Manifest], *, fail_on_warning: bool = False) -> Plan:
    """`manifests` are those `to_be_applied`. Changes the cluster's state into the one that would result."""
    state = cluster.state
    objects = admission.judge(state, manifests)
    add_outcomes(cluster, manifests, objects)
    refused = {(one.kind, one.namespace, one.name) for one in objects if not one.ok}
    accepted = (one for one in manifests if (one.kind, one.namespace, one.name) not in refused)
    warnings = [warning for manifest in accepted for warning in warnings_about(state, manifest)]
    warnings += shared_disks(state)

    given = to_plan(state)
    expanded = expand(state, given)
    admission.drop_sources(state)
    objects += quotas.exceeded(state, _wanted_claims(state, expanded))
    workloads, lone = place(cluster, expanded, [key for kind, key, _ in given if kind == "PersistentVolumeClaim"])
    replicas = [replica for workload in workloads for replica in workload.replicas]
    used = [claim for replica in replicas for claim in replica.claims]
    warnings += [warning for workload in workloads for warning in workload.warnings]
    warnings += [warning for claim in (*lone, *used) for warning in claim.warnings]

    summary = _summary(objects, replicas, lone)
    not_judged = [*NOT_JUDGED, *([_WITHOUT_SERVER] if any(one.judged_by == "table" for one in objects) else [])]
    if left_out := kinds_left_out(state):
        kinds = listed("kind", left_out, most=len(left_out))
        summary += f" Any pods and claims of the {kinds} are not judged."
        warnings.append(f"The files' objects of the {kinds} are not placed. To plan one, give the pods that it makes.")
        not_judged = [f"objects of the {kinds}", *not_judged]
    outcomes = [*(one.ok for one in objects), *(one.ok for one in replicas), *(one.ok for one in lone)]
    ok = bool(outcomes) and all(outcomes)
    if ok and warnings and fail_on_warning:
        ok = False
        summary += f" It fails because of {counted(len(set(warnings)), 'warning')}."
    # That the table has no objection is no finding. A place for a pod is one, and so is the server's consent.
    has_evidence = bool(replicas or lone) or all(one.judged_by == "server" for one in objects)
    return Plan(
        ok=ok,
        confirmed=ok and has_evidence and not warnings and not state.has_gaps,
        summary=summary,
        objects=objects,
        workloads=workloads,
        claims=lone,
        warnings=list(dict.fromkeys(warnings)),
        not_judged=not_judged,
    )


def _wanted_claims(state: ClusterState, expanded: list[Expanded]) -> list[Claim]:
    """Those that the pods need, and then the manifests' own, which may be larger than what is stored."""
    pods = (pod for workload in expanded for pod in workload.pods)
    needed = [claim for pod in pods for claim in claims_of(state, pod).values() if claim]
    return [*needed, *(one.obj for one in state.manifests if one.obj and one.kind == "PersistentVolumeClaim")]


def _summary(objects: list[ObjectPlan], replicas: list[Replica], claims: list[ClaimReport]) -> str:
    parts = []
    if refused := sum(not one.ok for one in objects):
        parts.append(f"{counted(refused, 'object')} would be refused, or would not work.")
    elif by_server := sum(one.judged_by == "server" for one in objects):
        parts.append(f"The API server accepts {counted(by_server, 'object')}.")
    elif objects and not (replicas or claims):
        parts.append(f"No rule that we know refuses the {counted(len(objects), 'object')}. There is no pod to place.")
    pods = counted(len(replicas), "pod")
    if failed := sum(not replica.ok for replica in replicas):
        parts.append(f"{failed:,} of {pods} cannot be placed.")
    elif replicas:
        parts.append(f"{'Apart from that, ' if refused else ''}{len(replicas):,} of {pods} can be placed.")
    if stuck := sum(not claim.ok for claim in claims):
        parts.append(f"{counted(stuck, 'claim')} without a pod would be stuck.")
    elif claims and not refused:
        parts.append(f"{counted(len(claims), 'claim')} without a pod would be fine.")
    return " ".join(parts) or "There is nothing to judge: the files hold no workload, new pod or manifest for storage."
