import msgspec
import pytest

from provisioner.errors import Refusal
from provisioner.kube.api.types import Volume
from provisioner.labelling.indexes import Indexes
from provisioner.labelling.upgrade.zonal import replacement_for, upgrade_for, vendor_keys
from provisioner.topology.index import NodeFacts
from provisioner.topology.policy import Policy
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


def test_only_a_drivers_own_zone_keys_count_as_vendor_keys():
    keys = [ZONE, BETA_ZONE, "kubernetes.io/hostname", "topology.gke.io/zone", "csi.hetzner.cloud/location", "x.io/dc"]
    found = vendor_keys(pv(terms=[{key: ["a"] for key in keys}]), Policy(key_map={"x.io/dc": ZONE}))
    assert found == sorted(keys[3:])


def test_a_replacement_keeps_alternatives_apart_and_refuses_what_it_cannot_prove():
    policy, terms = Policy(key_map={"x/zone": ZONE}), [{"x/zone": ["a"], "r": ["1"]}, {"x/zone": ["b"], "r": ["2"]}]
    expected = ((("r", ("1",)), (ZONE, ("a",))), (("r", ("2",)), (ZONE, ("b",))))
    assert replacement_for(pv(terms=terms), Indexes(), policy, 0).affinity == expected
    with pytest.raises(Refusal, match="nothing shows that the two agree"):
        preset = pv(driver="pd.csi.storage.gke.io", terms=[{"topology.gke.io/zone": ["a"]}])
        replacement_for(preset, Indexes(), Policy(), 0)
