from provisioner.topology.affinity import admits, describe_affinity, from_segments


def test_a_volume_without_segments_has_no_term_and_admits_every_node():
    assert from_segments([()]) == () and admits((), {"zone": "a"})


def test_segments_are_alternatives_each_of_whose_keys_must_match():
    affinity = from_segments([(("rack", "1"), ("zone", "a")), (("zone", "b"),), (("zone", "b"),)])
    assert describe_affinity(affinity) == "rack=1,zone=a or zone=b"
    nodes = ({"zone": "a", "rack": "1"}, {"zone": "b"}, {"zone": "a"})
    assert [admits(affinity, labels) for labels in nodes] == [True, True, False]
