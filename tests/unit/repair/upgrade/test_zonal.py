import msgspec
import pytest

from provisioner.errors import Refusal
from provisioner.kube.api.types import Volume
from provisioner.labelling.indexes import Indexes
from provisioner.repair.upgrade.zonal import upgrade_for
from provisioner.topology.index import NodeFacts
from provisioner.topology.segments import BETA_REGION, BETA_ZONE, REGION, ZONE
from tests.harness.labelling import volume


def pv(**options):
    return msgspec.convert(volume("pv", **options), Volume)


def upgrade(labels, node):
    indexes = Indexes()
    indexes.set_node("n1", None, NodeFacts(node))
    return upgrade_for(pv(labels=labels), indexes.of(""))


@pytest.mark.parametrize(
    ("labels", "node", "reason"),
    [
        ({BETA_ZONE: "a"}, {BETA_ZONE: "a"}, f"n1 lacks {ZONE}=a"),
        ({BETA_ZONE: "a"}, {BETA_ZONE: "a", ZONE: "b"}, f"n1 lacks {ZONE}=a"),
        ({ZONE: "a", BETA_REGION: "r"}, {ZONE: "a", BETA_REGION: "r"}, f"n1 lacks {REGION}=r"),
        ({ZONE: "a__b"}, {}, f"n1 lacks {ZONE}=a|b"),
        ({ZONE: "a____b"}, {ZONE: "a"}, "an empty name"),
        ({ZONE: ""}, {ZONE: "a"}, "an empty name"),
    ],
)
def test_a_volume_is_skipped_with_the_reason(labels, node, reason):
    with pytest.raises(Refusal) as refused:
        upgrade(labels, node)
    assert reason in str(refused.value)


@pytest.mark.parametrize("node", [{ZONE: "a"}, {ZONE: "a", BETA_ZONE: "a"}, {BETA_ZONE: "c"}, {REGION: "r"}])
def test_a_node_that_stays_in_or_stays_out_is_no_obstacle(node):
    assert upgrade({BETA_ZONE: "b__a"}, node) == ({ZONE: "b__a"}, (((ZONE, ("a", "b")),),))
