"""One sidecar on each node, beside a driver whose disks are that node's own."""

import asyncio
import json

from csi_provisioner_drivers.mock import Fault
from csi_provisioner_drivers.spec import GIB
from grpc import StatusCode

from provisioner.devcluster import objects
from provisioner.devcluster.objects import DRIVER, SELECTED_NODE
from provisioner.kube.client import Client
from provisioner.kube.config import for_sidecar
from provisioner.sidecar.informers import Informers, OwnNode
from provisioner.volumes.options import RequestOptions
from tests.harness import affinity, eventually, handed_claim, release, stays, wait_for_volume
from tests.harness.asking import claim_with_class

NODE_KEY = "topology.mock.csi.example.com/node"
# With no delay, all sidecars bid for each claim at the same moment.
FLAGS = (
    "--node-deployment",
    "--strict-topology",
    "--node-deployment-base-delay=0s",
    "--timeout=2m",
    "--http-endpoint=",
)


def test_three_sidecars_make_one_disk_for_each_claim_with_journals_of_their_own(
    api, cluster, start_driver, start_sidecar
):
    api.create_all([objects.storage_class("late"), objects.storage_class("now", immediate=True)])
    drivers = {node: start_driver(per_node=True, node_id=node) for node in ("n1", "n2", "n3")}
    holds = [driver.hold("CreateVolume") for driver in drivers.values()]
    for node, driver in drivers.items():
        start_sidecar(driver, *FLAGS, env={"NODE_NAME": node})
    placed = {node: api.create(handed_claim(f"on-{node}", "late", node)) for node in drivers}

    for hold in holds:
        hold.wait()
    for node in drivers:
        pages = json.dumps(api.list("Lease", objects.CSI, labels=f"csi-provisioner/node={node}"))
        assert [other for other, claim in placed.items() if claim["metadata"]["uid"] in pages] == [node]
    for hold in holds:
        hold.release()

    claims = [*placed.values(), *api.create_all(handed_claim(f"free-{number}", "now") for number in range(12))]
    for claim in claims:
        pv = wait_for_volume(api, claim)
        node = api.get(claim["kind"], claim["metadata"]["name"])["metadata"]["annotations"][SELECTED_NODE]
        assert affinity(pv) == [{NODE_KEY: [node]}]
        assert pv["spec"]["csi"]["volumeHandle"] in [disk.id for disk in drivers[node].disks()]
    assert sum(len(driver.calls("CreateVolume")) for driver in drivers.values()) == len(claims)
    assert not {"nodes", "csinodes"} & {request.resource for request in cluster.requests()}

    pv = wait_for_volume(api, placed["n2"])
    release(api, placed["n2"], pv)
    api.wait_gone("PersistentVolume", pv["metadata"]["name"])
    assert [node for node, driver in drivers.items() if driver.calls("DeleteVolume")] == ["n2"]


def test_a_node_bids_only_if_the_class_allows_it_and_it_has_room(api, start_driver, start_sidecar):
    driver = start_driver(per_node=True, node_id="n1", capacity=2 * GIB)
    start_sidecar(driver, *FLAGS, "--retry-interval-max=200ms", env={"NODE_NAME": "n1"})
    claim_with_class(api, "elsewhere", allowed=[{NODE_KEY: ["n2"]}])
    here = claim_with_class(api, "here", allowed=[{NODE_KEY: ["n1", "n2"]}])
    big = api.create(handed_claim("big", "here", size="5Gi"))

    def taken():
        claims = api.list("PersistentVolumeClaim")
        return [claim["metadata"]["name"] for claim in claims if SELECTED_NODE in claim["metadata"]["annotations"]]

    wait_for_volume(api, here)
    eventually(lambda: len(driver.calls("GetCapacity")) >= 3)
    stays(lambda: taken() == ["here"], 0.3)
    driver.config.capacity = 10 * GIB
    wait_for_volume(api, big)
    assert taken() == ["big", "here"]


def test_a_node_that_won_a_claim_and_had_no_room_backs_off(api, start_driver, start_sidecar):
    api.create(objects.storage_class("now", immediate=True))
    driver = start_driver(per_node=True, node_id="n1")
    driver.config.faults.append(Fault("CreateVolume", StatusCode.RESOURCE_EXHAUSTED))
    start_sidecar(driver, *FLAGS, "--retry-interval-start=5m", "--retry-interval-max=5m", env={"NODE_NAME": "n1"})
    api.create(handed_claim("data", "now"))
    driver.wait_for("CreateVolume", 1)
    stays(lambda: len(driver.calls("CreateVolume")) == 1, 1.5)


async def test_a_node_keeps_in_memory_only_the_claims_and_volumes_that_concern_it(api, cluster):
    for node in ("n1", "n2"):
        api.create(handed_claim(node, "late", node))
        term = {"matchExpressions": [{"key": NODE_KEY, "operator": "In", "values": [node]}]}
        spec = {
            "accessModes": ["ReadWriteOnce"],
            "capacity": {"storage": "1Gi"},
            "csi": {"driver": DRIVER, "volumeHandle": node},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [term]}},
        }
        api.create(objects.named("PersistentVolume", node, spec=spec))

    async with Client(for_sidecar(str(cluster.kubeconfig("sidecar")), ""), fence=None) as client:
        informers = Informers(client, RequestOptions(DRIVER, frozenset(), True), OwnNode("n1", {NODE_KEY: "n1"}))
        running = asyncio.create_task(informers.run())
        await informers.synced()
        running.cancel()
        await asyncio.wait([running])
    assert ([*informers.claims.items], [*informers.volumes.items]) == (["apps/n1"], ["n1"])
