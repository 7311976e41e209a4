"""What to do about a PV that is out of its pod's reach, or out of every node's."""

from collections.abc import Iterator

from provisioner.diagnose import remedies
from provisioner.diagnose.reports import Problem
from provisioner.diagnose.scheduler.cluster import Cluster, required_of, translated_affinity
from provisioner.diagnose.scheduler.nodes.node_set import NodeSet
from provisioner.diagnose.wording import describe_terms, domains, kubectl
from provisioner.kube.api.types import Expression, Volume
from provisioner.topology.segments import BETA_REGION, BETA_ZONE, HOSTNAME, REGION, ZONE
from provisioner.topology.zone_labels import enforced_labels
from provisioner.volumes.drivers import driver_behind

_NODE_KEY_ENDINGS = ("hostname", "node", "nodename", "node-name", "nodeid", "node-id", "host")
_PLACE_KEYS = (ZONE, REGION, HOSTNAME, BETA_ZONE, BETA_REGION)


def unreachable(cluster: Cluster, volume: Volume) -> tuple[str, str]:
    """For a PV that no node can reach: a clause that says what it needs, and the remedy."""
    remedy = f"Add a node with those labels. {way_elsewhere(cluster, volume)}"
    required = required_of(volume)
    if required is None or cluster.by_affinity(volume):
        return f"is labelled with {labelled_places(volume)}", remedy
    translated, driver = translated_affinity(volume), driver_behind(volume)
    if translated is None or not cluster.migrated_nodes(volume):
        if guarded := _kept_out_by_guard(cluster, volume):
            remedy = f"Run the node plugin of {driver} on {guarded.listed()}, if it can run there. Otherwise: {remedy}"
        elif relabelling := _relabelling(cluster, volume):
            remedy = relabelling
        elif is_of_lost_node(cluster, volume):
            remedy = remedies.start_empty(volume)
        return f"needs {describe_terms(required)}", remedy
    if cluster.nodes.selected(required) - cluster.with_driver(driver):
        remedy = f"Install the driver {driver}. The kubelet labels each node when the node plugin registers there."
    return f"is an in-tree volume that {driver} has taken over, so it needs {describe_terms(translated)}", remedy


def way_elsewhere(cluster: Cluster, volume: Volume) -> str:
    """The other choice, beside taking the pod to its volume. `move` needs a CSI snapshot that leaves the node."""
    owner = volume.spec.claim_ref
    can_move = volume.spec.csi and "ReadWriteMany" not in volume.spec.access_modes
    if owner and can_move and volume.status.phase == "Bound" and not is_node_local(cluster, volume):
        return f"Or move the volume to its pod with {remedies.move_command((owner.namespace, owner.name))}."
    return "Or copy its data to a new claim."


def missing_driver(cluster: Cluster, driver: str) -> Problem | None:
    """For a driver that no node has. It is one cause, whichever class, PV or pod names the driver."""
    if not cluster.state.knows("CSINode") or driver in cluster.registered_drivers:
        return None
    summary = f"The driver {driver} is not registered on any node."
    remedy = f"Install the driver {driver}, or check that its node plugin and its registrar run."
    if meant := cluster.driver_like(driver):
        remedy = f"If {meant} was meant, create the class again with that provisioner. Otherwise: {remedy}"
    return Problem(summary, remedy, summary)


def labelled_places(volume: Volume) -> str:
    return " and ".join(
        dict.fromkeys(domains(key, values) for key, values in enforced_labels(volume.metadata.labels).items())
    )


def is_node_local(cluster: Cluster, volume: Volume) -> bool:
    return any(_names_node(one) or not cluster.nodes.all.isdisjoint(one.values) for one in _demands(volume))


def is_of_lost_node(cluster: Cluster, volume: Volume) -> bool:
    named = [one for one in _demands(volume) if _names_node(one)]
    return bool(named) and not any(cluster.nodes.within(one.key, one.values) for one in named)


def _names_node(expression: Expression) -> bool:
    """Drivers of local disks have keys of their own for the node, such as topology.topolvm.io/node."""
    return expression.key.rpartition("/")[2].lower() in _NODE_KEY_ENDINGS


def _demands(volume: Volume) -> Iterator[Expression]:
    required = required_of(volume)
    for term in required.node_selector_terms if required else ():
        yield from (one for one in term.match_expressions if one.operator == "In")


def _kept_out_by_guard(cluster: Cluster, volume: Volume) -> NodeSet:
    """The nodes in the PV's place that lack its driver. The sidecar's PVs have a guard that keeps such nodes out."""
    nodes, required = cluster.nodes, required_of(volume)
    terms = required.node_selector_terms if required and volume.spec.csi else ()
    places = ([one for one in term.match_expressions if one.operator == "In"] for term in terms)
    return nodes.union(nodes.satisfying(place) for place in places if place) - cluster.with_driver(
        driver_behind(volume)
    )


def _relabelling(cluster: Cluster, volume: Volume) -> str:
    """The remedy if the PV's place still has nodes, which name it by another key."""
    nodes = cluster.nodes
    for wanted in _demands(volume):
        for value in () if nodes.within(wanted.key, wanted.values) else wanted.values:
            for key in _PLACE_KEYS:
                if alike := nodes.within(key, [value]) - nodes.having(wanted.key):
                    command = kubectl("label", "nodes", "-l", f"{key}={value}", f"{wanted.key}={value}")
                    return (
                        f"The label {key}={value} is on {alike.listed()}. If that is the same place, add the label "
                        f"that the PV needs with {command}, and see that new nodes there get it too."
                    )
    return ""
