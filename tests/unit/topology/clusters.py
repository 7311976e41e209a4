"""Clusters for the tests of topology: a dict from a node's name to its labels and its registered keys."""

from provisioner.kube.api.types import Expression, TopologyTerm
from provisioner.topology.index import NodeFacts, NodeIndex, Registration
from provisioner.topology.requirement import Placement
from provisioner.topology.segments import ZONE

DRIVER = "ebs.csi.aws.com"
KEY = "topology.ebs.csi.aws.com/zone"
RACK = "example.com/rack"


def index_of(nodes, created=0.0, driver=DRIVER):
    index = NodeIndex(driver)
    for name, (labels, keys) in nodes.items():
        index.set_node(name, NodeFacts(labels, created))
        index.set_registration(name, Registration(keys and tuple(sorted(keys))))
    return index


def placement(terms=(), node="", claim="data"):
    allowed = tuple(TopologyTerm(tuple(Expression(k, tuple(v)) for k, v in term.items())) for term in terms)
    return Placement(claim, "fast", allowed, node)


def zonal(*zones):
    return {zone: ({KEY: zone, ZONE: zone}, [KEY]) for zone in zones}


def random_node(rng):
    """Mostly in order, but now and then with a label missing or wrong, other keys, or no driver."""
    zone, rack = rng.choice(["a", "b", "c", ""]), rng.choice("12")
    labels = {KEY: zone, ZONE: zone, RACK: rack, "row": rack, "pool": rng.choice(["cpu", "gpu"])}
    if rng.random() < 0.15:
        labels[rng.choice([ZONE, "row"])] = rng.choice("abc12")
    if rng.random() < 0.1:
        del labels[rng.choice(sorted(labels))]
    return labels, rng.choice([None, [KEY], [KEY, RACK], [KEY, RACK], [KEY, RACK], [KEY, ZONE]])


def random_nodes(rng):
    return {f"n{number}": random_node(rng) for number in range(rng.randrange(1, 9))}


def shuffled(rng, nodes):
    return dict(rng.sample(list(nodes.items()), len(nodes)))
