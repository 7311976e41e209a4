"""Holds new and growing claims against ResourceQuotas and LimitRanges. A dry run sees only one claim at a time."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from provisioner.diagnose.plan.reports import Objection, ObjectPlan
from provisioner.diagnose.state.cluster_state import ClusterState, key_of
from provisioner.diagnose.state.manifests import LimitRange, Quota
from provisioner.diagnose.wording import listed
from provisioner.kube.api.quantity import format_bytes, size_of
from provisioner.kube.api.types import Claim

LIMITING_KINDS = ("ResourceQuota", "LimitRange")
_CLAIMS, _BYTES = "persistentvolumeclaims", "requests.storage"


def exceeded(state: ClusterState, wanted: Iterable[Claim]) -> Iterator[ObjectPlan]:
    """`wanted` are claims as they would be. The state's claims with a UID are as they are."""
    by_namespace = defaultdict(list)
    for claim in {key_of(claim): claim for claim in wanted}.values():
        by_namespace[claim.metadata.namespace].append(claim)
    for kind, check in (("ResourceQuota", _over_quota), ("LimitRange", _out_of_range)):
        for (namespace, name), limits in state.tables[kind].items():
            if (kind, (namespace, name)) in state.from_files and not _is_about_claims_alone(limits):
                state.note_gap(f"Whether the files' {kind} admits these pods is not checked.")
            if problems := list(check(state, limits, by_namespace[namespace])):
                yield ObjectPlan(
                    kind=kind, namespace=namespace, name=name, ok=False, judged_by="table", problems=problems
                )


def _is_about_claims_alone(limits: Quota | LimitRange) -> bool:
    if isinstance(limits, LimitRange):
        return all(limit.type == "PersistentVolumeClaim" for limit in limits.spec.limits)
    return not limits.spec.scope_selector and all(name.endswith((_CLAIMS, _BYTES)) for name in limits.spec.hard)


def _usage(state: ClusterState, claims: Iterable[Claim]) -> Counter[str]:
    usage: Counter[str] = Counter()
    for claim in claims:
        of_class = f"{state.class_name_of(claim)}.storageclass.storage.k8s.io/"
        usage.update({_CLAIMS: 1, f"count/{_CLAIMS}": 1, of_class + _CLAIMS: 1})
        usage.update({_BYTES: claim.size, of_class + _BYTES: claim.size})
    return usage


def _over_quota(state: ClusterState, quota: Quota, claims: list[Claim]) -> Iterator[Objection]:
    if quota.spec.scope_selector or not claims:
        return
    formers = (one.existing for one in state.manifests if one.kind == "PersistentVolumeClaim" and one.existing)
    stored = {key_of(one): one for one in (*state.claims.values(), *formers) if one.metadata.uid}
    present = _usage(state, (claim for key, claim in stored.items() if key[0] == quota.metadata.namespace))
    added = _usage(state, claims) - _usage(state, (stored[key] for key in map(key_of, claims) if key in stored))
    for name, hard in quota.spec.hard.items():
        used = max(present[name], size_of(quota.status.used.get(name)))
        if added[name] and used + added[name] > size_of(hard):
            shown = format_bytes if name.endswith(_BYTES) else str
            message = f"It allows {hard} of {name}, with {shown(used)} used and {shown(added[name])} more asked for."
            yield Objection(rule="quota", message=message, remedy="Raise the quota, or ask for less.")


def _out_of_range(state: ClusterState, limit_range: LimitRange, claims: list[Claim]) -> Iterator[Objection]:
    for limit in limit_range.spec.limits:
        least, most = limit.min.get("storage"), limit.max.get("storage")
        if limit.type != "PersistentVolumeClaim":
            continue
        small = [claim for claim in claims if claim.size < size_of(least)]
        large = [claim for claim in claims if most is not None and claim.size > size_of(most)]
        for outside, bound in ((small, f"at least {least}"), (large, f"at most {most}")):
            if outside:
                names = listed("claim", (claim.metadata.name for claim in outside))
                message = f"It wants a claim to have {bound}, and so refuses the {names}."
                yield Objection(rule="quota", message=message, remedy="Change the size, or the LimitRange.")
