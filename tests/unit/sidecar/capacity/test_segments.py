import random

from provisioner.sidecar.capacity.segments import SegmentIndex, node_segments
from provisioner.topology.index import NodeFacts, NodeIndex, Registration
from provisioner.topology.segments import segment


def test_each_node_counts_by_its_own_keys_once_it_has_their_labels():
    index = NodeIndex("d")
    for name, labels, keys in [
        ("old", {"zone": "a", "rack": "1"}, ("zone",)),
        ("twin", {"zone": "a", "rack": "2"}, ("zone",)),
        ("new", {"zone": "b", "rack": "1"}, ("rack", "zone")),
        ("unlabelled", {"zone": "c"}, ("rack", "zone")),
        ("driverless", {"zone": "d"}, None),
    ]:
        index.set_node(name, NodeFacts(labels))
        index.set_registration(name, Registration(keys))
    assert node_segments(index) == {(("zone", "a"),), (("rack", "1"), ("zone", "b"))}


def test_a_node_without_keys_does_not_offer_room_to_all_nodes():
    index = NodeIndex("d")
    index.set_node("keyless", NodeFacts({"zone": "a"}))
    index.set_registration("keyless", Registration(()))
    assert node_segments(index) == set()


def test_without_topology_there_is_one_segment_for_everywhere():
    assert node_segments(None) == {()}


def test_a_volume_concerns_the_segments_that_agree_with_it_on_their_shared_keys():
    chance = random.Random(1)

    def any_segment():
        return segment({key: chance.choice("123") for key in chance.sample("wxyz", chance.randint(0, 3))})

    places = SegmentIndex(any_segment() for _ in range(80))
    for _ in range(300):
        volume = dict(any_segment())
        agreement = {place: {volume[key] == value for key, value in place if key in volume} for place in places.all}
        assert sorted(places.reaching(segment(volume))) == sorted(p for p in agreement if agreement[p] == {True})
