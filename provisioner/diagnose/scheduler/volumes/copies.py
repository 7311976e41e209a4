"""Where the source of a clone or a restore is. The scheduler chooses the copy's node without regard to that."""

from collections.abc import Iterator

from provisioner.diagnose.scheduler.cluster import Cluster
from provisioner.diagnose.scheduler.nodes.node_set import NodeSet
from provisioner.diagnose.scheduler.rules import Rule
from provisioner.diagnose.scheduler.volumes.reach import is_node_local
from provisioner.kube.api.selectors import without_fields
from provisioner.kube.api.types import Claim, Volume
from provisioner.volumes import sources
from provisioner.volumes.builder import source_of
from provisioner.volumes.volume_request import CLAIM, SNAPSHOT, Source


def source_rules(cluster: Cluster, claim: Claim) -> Iterator[Rule]:
    """Some drivers do copy from one place to another, so the rule is not certain."""
    nodes = cluster.nodes
    source = source_of(claim)
    if source is None or claim.spec.volume_name:
        return
    original, reach = _place_of(cluster, source)

    def words(names: NodeSet) -> str:
        return (
            f"claim {claim.metadata.name} is a copy of {original}, which can be reached from "
            f"{nodes.describe(reach)} and not from {nodes.describe(names)}"
        )

    remedy = (
        "Most drivers copy only within one place. "
        "Use a WaitForFirstConsumer class, and give the pod a node affinity for the place of the source."
    )
    yield Rule("source", nodes.all - reach, words, remedy, "its claim's source is in another place", certain=False)


def _place_of(cluster: Cluster, source: Source) -> tuple[str, NodeSet]:
    """Words for the source, and the nodes that reach it: all of them if that is not known."""
    everywhere = cluster.nodes.all
    if source.kind == CLAIM:
        volume = _volume_of(cluster, source.namespace, source.name)
        return str(source), cluster.reaching(volume) if volume else everywhere
    tables = cluster.state.tables
    snapshot: sources.VolumeSnapshot | None = tables[SNAPSHOT].get((source.namespace, source.name))
    if source.kind != SNAPSHOT or snapshot is None:
        return str(source), everywhere
    stated = sources.data_of_snapshot("", tables["VolumeSnapshotContent"].get(snapshot.content_name))
    if stated.node:
        return str(source), cluster.nodes.named([stated.node])
    if stated.place:
        return str(source), cluster.nodes.selected(without_fields(stated.place))
    # A cloud's snapshot can be restored in any zone, but that of a node's own disk stays on the node.
    claim_name = snapshot.spec.source.persistent_volume_claim_name
    volume = _volume_of(cluster, source.namespace, claim_name)
    if volume and is_node_local(cluster, volume):
        return f"{source} of claim {claim_name}", cluster.reaching(volume)
    return str(source), everywhere


def _volume_of(cluster: Cluster, namespace: str, claim_name: str) -> Volume | None:
    claim = cluster.state.claims.get((namespace, claim_name))
    return cluster.state.volumes.get(claim.spec.volume_name) if claim else None
