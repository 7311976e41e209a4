"""Random clusters, classes and drivers, judged as the scheduler would judge the PV, also once the nodes have changed.

The oracle is `fits`, on the PV's JSON. It shares no code with the product.
"""

import random
from collections import Counter
from itertools import product

import pytest
from msgspec.structs import replace

from provisioner.csi import csi_pb2 as pb
from provisioner.errors import Refusal
from provisioner.topology.policy import Policy
from provisioner.topology.presets import PRESETS
from provisioner.topology.requirement import requirement
from provisioner.volumes import pv
from tests.unit.topology.clusters import index_of, placement
from tests.unit.volumes.samples import volume_request

EBS, COMPUTE, NEVER_EBS = "ebs.csi.aws.com", "eks.amazonaws.com/compute-type", ("fargate", "auto", "hybrid")
REQUEST = volume_request()
DRIVERS = [EBS, "pd.csi.storage.gke.io", "csi.hetzner.cloud"]  # Each kind of guard, for a zone and for a region.
RACK, HOST = "example.com/rack", "kubernetes.io/hostname"
PLACE_LABELS = ("topology.kubernetes.io/zone", "topology.kubernetes.io/region")


def fits(volume, labels):
    """The scheduler's plugins VolumeBinding and VolumeZone."""

    def holds(key, operator, values=()):
        return {"In": labels.get(key) in values, "NotIn": labels.get(key) not in values, "Exists": key in labels}[
            operator
        ]

    terms = volume["spec"]["nodeAffinity"]["required"]["nodeSelectorTerms"]
    if not any(all(holds(**each) for each in term["matchExpressions"]) for term in terms):
        return False
    if not any(key in labels for key in PLACE_LABELS):
        return True
    return all(labels.get(key) in value.split("__") for key, value in volume["metadata"].get("labels", {}).items())


def reaches(segments, labels):
    """What the PV of the Go sidecar admits."""
    return any(dict(place).items() <= labels.items() for place in segments)


class Cloud:
    def __init__(self, driver, seed):
        self.rng, self.driver = random.Random(seed), driver
        [(self.key, self.label)] = PRESETS[driver].items()
        self.keys = self.rng.choice([[self.key], [self.key], [self.key, RACK], [self.key, HOST]])
        self.nodes = {f"n{number}": self.any_node(f"n{number}") for number in range(self.rng.randint(1, 7))}

    def worker(self, name, zone=None):
        zone = zone or self.rng.choice("abc")
        return {self.key: zone, self.label: zone, RACK: self.rng.choice("12"), HOST: name}, self.keys

    def without_driver(self, name, zone=None):
        labels = {self.label: zone or self.rng.choice("abcz"), RACK: self.rng.choice("12"), HOST: name}
        return labels | self.rng.choice([{}, {}, *({COMPUTE: kind} for kind in NEVER_EBS)]), None

    def any_node(self, name):
        labels, keys = self.worker(name) if self.rng.random() < 0.75 else self.without_driver(name)
        if self.rng.random() < 0.15:
            labels[self.rng.choice([self.key, self.label])] = self.rng.choice(["a", "b", ""])
        if self.rng.random() < 0.05:
            labels[COMPUTE] = "hybrid"
        if self.rng.random() < 0.05:
            del labels[self.label]
        return labels, keys

    def terms(self, labels):
        values = {self.key: "abcz", self.label: "abcz", RACK: "12"}
        named = (self.rng.sample(labels, self.rng.randint(1, len(labels))) for _ in range(self.rng.randrange(3)))
        return [{key: self.rng.sample(values[key], 2) for key in keys} for keys in named]

    def provision(self, terms, answer):
        """The driver's reply and our PV, or None if the claim is refused."""
        index = index_of(self.nodes, driver=self.driver)
        try:
            asked = requirement(index, Policy(), placement(terms, self.rng.choice(["", *self.nodes])))
        except Refusal:
            return None
        reply = answer(asked)
        request = replace(REQUEST, provisioner=self.driver)
        location = pv.locate(request, reply, index, Policy(), now=1000)
        return reply, pv.build_volume(request, pb.Volume(volume_id="v"), location, self.driver, "")


def zonal(asked):
    return asked.preferred[:1]


def regional(asked):
    return asked.preferred[:2]


def echoing(asked):
    return asked.requisite


@pytest.mark.parametrize("driver", DRIVERS)
def test_a_pv_admits_no_node_that_the_drivers_key_keeps_out_and_each_node_with_the_driver_that_it_admits(driver):
    seen = Counter()
    for seed in range(250):
        cloud = Cloud(driver, seed)
        made = cloud.provision(
            cloud.terms([cloud.key, cloud.label, RACK]), cloud.rng.choice([zonal, regional, echoing])
        )
        if not made:
            continue
        reply, volume = made
        seen[
            "translated" if "csi-provisioner/accessible-topology" in volume["metadata"]["annotations"] else "kept"
        ] += 1
        later = [make(f"later-{zone}", zone) for zone in "abcz" for make in (cloud.worker, cloud.without_driver)]
        for labels, keys in [*cloud.nodes.values(), *later]:
            if keys and reaches(reply, labels):
                assert fits(volume, labels), seed
            elif not reaches(reply, labels) and fits(volume, labels):
                # The one gap: a later node without the EBS driver, of a kind on which that driver could run.
                assert (driver, keys, labels[HOST][:5], labels.get(COMPUTE)) == (EBS, None, "later", None), seed
                seen["let in"] += 1
    assert seen["translated"] > 50 and seen["kept"] > 20 and bool(seen["let in"]) == (driver == EBS), seen


@pytest.mark.parametrize("driver", DRIVERS)
def test_the_volume_of_a_driver_that_echoes_admits_every_later_worker_that_the_class_allows(driver):
    checked = 0
    for seed in range(150):
        cloud = Cloud(driver, seed)
        terms = cloud.terms([key for key in cloud.keys if key != HOST])
        has_registered = any(keys for _, keys in cloud.nodes.values())  # Or else nothing shows that RACK is a key.
        if terms and has_registered and (made := cloud.provision(terms, echoing)):
            for zone, rack in product("abcz", "12"):
                labels = cloud.worker("replacement", zone)[0] | {RACK: rack}
                allowed = any(all(labels[key] in values for key, values in term.items()) for term in terms)
                assert fits(made[1], labels) == allowed, seed
                checked += allowed
    assert checked > 150
