"""The claims that a command line names."""

import re
from typing import NamedTuple

from provisioner.diagnose.state.kinds import KINDS
from provisioner.diagnose.state.manifests import Workload
from provisioner.errors import UsageError
from provisioner.kube.api.resources import CLAIMS
from provisioner.kube.api.types import Object
from provisioner.kube.client import Client
from provisioner.repair.replace.records import records_if_permitted


class ClaimSelection(NamedTuple):
    """With neither names nor sets, it is every claim of the namespace, or of the cluster if that is empty."""

    namespace: str = ""
    names: tuple[str, ...] = ()
    stateful_sets: tuple[Workload, ...] = ()

    def has(self, namespace: str, name: str) -> bool:
        if self.namespace not in ("", namespace):
            return False
        if not self.names and not self.stateful_sets:
            return True
        return name in self.names or any(is_claim_of(workload, name) for workload in self.stateful_sets)


def ordinal_of(stateful_set: Workload, claim: str) -> int | None:
    """The replica that has the claim from a template. That replica may have been scaled away."""
    for template in stateful_set.spec.volume_claim_templates:
        stem = f"{template.metadata.name}-{stateful_set.metadata.name}-"
        if found := re.fullmatch(re.escape(stem) + "(0|[1-9][0-9]*)", claim):
            return int(found[1])
    return None


def is_claim_of(stateful_set: Workload, claim: str) -> bool:
    sources = (volume.persistent_volume_claim for volume in stateful_set.spec.template.spec.volumes)
    return ordinal_of(stateful_set, claim) is not None or any(each and each.claim_name == claim for each in sources)


async def select_claims(client: Client, namespace: str, claims: list[str], stateful_sets: list[str]) -> ClaimSelection:
    """A name that stands for nothing is a mistake, and never a success with nothing to do."""
    for name in claims:
        if not await client.get(CLAIMS, Object, name, namespace) and not await _has_record(client, namespace, name):
            raise _absent("claim", name, namespace)
    workloads = []
    for name in stateful_sets:
        workload = await client.get(KINDS["StatefulSet"].resource, Workload, name, namespace)
        if workload is None:
            raise _absent("StatefulSet", name, namespace)
        workloads.append(workload)
    return ClaimSelection(namespace, tuple(claims), tuple(workloads))


async def _has_record(client: Client, namespace: str, name: str) -> bool:
    """A repair must be finished even if its claim has been deleted."""
    claims = (member.claim for record in await records_if_permitted(client) for member in record.members)
    return any((claim.namespace, claim.name) == (namespace, name) for claim in claims)


def _absent(kind: str, name: str, namespace: str) -> UsageError:
    return UsageError(f"There is no {kind} {name[:300]!r} in namespace {namespace[:300]}. Check its name and -n.")
