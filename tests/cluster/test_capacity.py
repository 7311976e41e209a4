"""CSIStorageCapacity objects, and what the real scheduler makes of them."""

import asyncio

import pytest
from csi_provisioner_drivers.mock import Fault
from grpc import StatusCode

from provisioner.csi.connection import Driver
from provisioner.devcluster import objects
from provisioner.devcluster.client import identity
from provisioner.devcluster.objects import CSI, DRIVER, DRIVER_ZONE, ZONE
from provisioner.kube import config
from provisioner.kube.api.resources import CLASSES
from provisioner.kube.api.types import StorageClass
from provisioner.kube.client import PAGE_SIZE, Client
from provisioner.kube.informer import Informer
from provisioner.sidecar.capacity.publisher import CapacityOptions, Publisher
from provisioner.topology.index import NodeFacts, NodeIndex, Registration
from tests.harness import affinity, eventually, handed_claim, release, stays, wait_for_volume

KIND = "CSIStorageCapacity"
GIB = 1 << 30
MANAGED_BY = "csi.storage.k8s.io/managed-by"
LABELS = {"csi.storage.k8s.io/drivername": DRIVER, MANAGED_BY: "external-provisioner"}
# No poll comes in a test's time, unless it asks for one.
FLAGS = ("--enable-capacity", "--kube-api-capacity-qps=500", "--capacity-poll-interval=1h")
NO_OWNER = "--capacity-ownerref-level=-1"
OFTEN = "--capacity-poll-interval=100ms"


@pytest.fixture
def zones(api, driver):
    """Zone a has 10 GiB and zone b 20 GiB, for the class `fast`."""
    driver.config.pools.update(a=10 * GIB, b=20 * GIB)
    api.create_all([*objects.zonal_nodes(["a", "b"]), objects.storage_class("fast")])


def wait_for_rows(api, *wanted):
    """Until the objects are exactly these, each as "class place capacity". Returns the objects."""

    def row(obj):
        place = ",".join(obj["nodeTopology"].get("matchLabels", {}).values()) or "anywhere"
        return f"{obj['storageClassName']} {place} {obj['capacity']}"

    def check():
        found = sorted(api.list(KIND), key=row)
        assert [row(obj) for obj in found] == sorted(wanted)
        return found

    return eventually(check)


def writes(cluster):
    mine = [request for request in cluster.requests() if request.resource == "csistoragecapacities"]
    return [(request.verb, request.name) for request in mine if request.verb not in ("list", "watch")]


def capacity(name, class_name, place, size, labels=LABELS, **metadata):
    fields = {"storageClassName": class_name, "nodeTopology": {"matchLabels": place}}
    metadata = {"labels": labels, **metadata}
    return objects.named(KIND, name, CSI, metadata=metadata, capacity=size, maximumVolumeSize=size, **fields)


def controller(kind, name):
    return {"apiVersion": "apps/v1", "kind": kind, "name": name, "uid": f"uid-of-{name}", "controller": True}


def own_pod(*owners):
    pod = objects.pod("me", namespace=CSI)
    pod["metadata"]["ownerReferences"] = list(owners)
    return pod


def test_objects_follow_nodes_and_classes(api, driver, zones, start_sidecar):
    parameters = {"tier": "hot", "csi.storage.k8s.io/fstype": "xfs"}
    api.create_all([objects.storage_class("now", immediate=True), objects.storage_class("foreign", "other.example")])
    sidecar = start_sidecar(driver, *FLAGS, NO_OWNER)
    first, _ = wait_for_rows(api, "fast a 10Gi", "fast b 20Gi")
    assert (first["metadata"]["generateName"], first["metadata"]["labels"]) == ("csisc-", LABELS)
    assert first["nodeTopology"] == {"matchLabels": {DRIVER_ZONE: "a"}}

    api.delete(*identity(first))
    wait_for_rows(api, "fast a 10Gi", "fast b 20Gi")

    api.delete("Node", "a-1")
    api.create_all([*objects.zonal_nodes(["c"]), objects.storage_class("hot", parameters=parameters)])
    wait_for_rows(api, "fast b 20Gi", "fast c 1Ei", "hot b 20Gi", "hot c 1Ei")
    request = next(request for request in driver.calls("GetCapacity") if request.parameters)
    assert (dict(request.parameters), list(request.volume_capabilities)) == (parameters, [])

    api.delete("StorageClass", "fast")
    wait_for_rows(api, "hot b 20Gi", "hot c 1Ei")
    names = ("desired_goal", "desired_current", "obsolete")
    eventually(lambda: [sidecar.metric(f"csistoragecapacities_{name}") for name in names] == [2, 2, 0])


def test_a_create_and_a_delete_refresh_every_class_in_their_zone_and_no_other(api, driver, zones, start_sidecar):
    api.create(objects.storage_class("now", immediate=True))
    start_sidecar(driver, *FLAGS, NO_OWNER, "--capacity-for-immediate-binding")
    untouched = ("fast b 20Gi", "now b 20Gi")
    wait_for_rows(api, "fast a 10Gi", "now a 10Gi", *untouched)

    claim = api.create(handed_claim("data", "fast", node="a-1"))
    wait_for_rows(api, "fast a 9Gi", "now a 9Gi", *untouched)
    release(api, claim, wait_for_volume(api, claim))
    wait_for_rows(api, "fast a 10Gi", "now a 10Gi", *untouched)
    assert {request.accessible_topology.segments[DRIVER_ZONE] for request in driver.calls("GetCapacity")[4:]} == {"a"}


def test_an_earlier_sidecars_objects_are_adopted_and_only_the_wrong_ones_written(
    api, cluster, driver, zones, start_sidecar
):
    old, new = controller("ReplicaSet", "old"), controller("ReplicaSet", "new")
    a, b = {DRIVER_ZONE: "a"}, {DRIVER_ZONE: "b"}
    api.create_all(
        [
            own_pod(new),
            capacity("right", "fast", a, "10Gi", ownerReferences=[new]),
            capacity("duplicate", "fast", a, "10Gi", ownerReferences=[old]),
            capacity("inherited", "fast", b, "20Gi", ownerReferences=[old], annotations={"keep": "me"}),
            capacity("no-zone", "fast", {DRIVER_ZONE: "gone"}, "1Gi"),
            capacity("no-class", "gone", a, "1Gi"),
            capacity("not-ours", "gone", b, "1Gi", LABELS | {MANAGED_BY: "someone"}),
        ]
    )
    start_sidecar(driver, *FLAGS, OFTEN, env={"POD_NAME": "me"})

    driver.wait_for("GetCapacity", 10)
    _, inherited, _ = wait_for_rows(api, "fast a 10Gi", "fast b 20Gi", "gone b 1Gi")
    assert (inherited["metadata"]["ownerReferences"], inherited["metadata"]["annotations"]) == ([new], {"keep": "me"})
    deleted = [("delete", name) for name in ("duplicate", "no-class", "no-zone")]
    assert sorted(writes(cluster)) == [*deleted, ("update", "inherited")]


def test_a_missing_owner_or_permission_costs_only_capacity_and_only_until_it_arrives(
    api, driver, zones, permissions, start_sidecar
):
    permissions.withhold("csistoragecapacities")
    sidecar = start_sidecar(driver, *FLAGS, "--capacity-ownerref-level=2", env={"POD_NAME": "me"})
    sidecar.wait_for_log("Pod csi/me cannot be found. Check POD_NAME and NAMESPACE.")

    deployment = controller("Deployment", "driver")
    template = objects.pod("me", labels={"app": "driver"})
    spec = {"selector": {"matchLabels": {"app": "driver"}}, "template": {k: template[k] for k in ("metadata", "spec")}}
    replicas = objects.named("ReplicaSet", "driver-1", CSI, metadata={"ownerReferences": [deployment]}, spec=spec)
    api.create_all([replicas, own_pod(controller("ReplicaSet", "driver-1"))])
    sidecar.wait_for_log("No permission to list csistoragecapacities")
    wait_for_volume(api, api.create(handed_claim("data", "fast", node="a-1")))

    permissions.restore()
    for obj in wait_for_rows(api, "fast a 9Gi", "fast b 20Gi"):
        assert obj["metadata"]["ownerReferences"] == [deployment]


def test_the_last_figures_stand_while_the_driver_cannot_tell(api, driver, zones, start_sidecar):
    sidecar = start_sidecar(driver, *FLAGS, NO_OWNER, OFTEN)
    before = wait_for_rows(api, "fast a 10Gi", "fast b 20Gi")

    driver.config.faults.append(Fault("GetCapacity", StatusCode.INTERNAL))
    sidecar.wait_for_log("Cannot refresh the capacity of class fast")
    driver.config.pools["a"] = 0
    stays(lambda: wait_for_rows(api, "fast a 10Gi", "fast b 20Gi") == before, 0.3)

    driver.config.faults.clear()
    wait_for_rows(api, "fast a 0", "fast b 20Gi")


def test_a_driver_without_topology_gets_one_object_for_all_nodes(api, start_driver, start_sidecar):
    me, _ = api.create_all([own_pod(), objects.storage_class("fast")])
    driver = start_driver(topology=False, capacity=5 * GIB)
    start_sidecar(driver, *FLAGS, "--capacity-ownerref-level=0", env={"POD_NAME": "me"})
    [obj] = wait_for_rows(api, "fast anywhere 5Gi")
    assert [owner["uid"] for owner in obj["metadata"]["ownerReferences"]] == [me["metadata"]["uid"]]

    api.create(handed_claim("data", "fast", node="any"))
    wait_for_rows(api, "fast anywhere 4Gi")


def test_each_node_of_a_daemon_set_keeps_its_own_objects(api, start_driver, start_sidecar):
    api.create(objects.storage_class("fast"))
    long = "n" * 50
    for node in ("short", long):
        driver = start_driver(per_node=True, node_id=node, capacity=GIB)
        start_sidecar(driver, *FLAGS, NO_OWNER, "--node-deployment", env={"NODE_NAME": node})
    found = wait_for_rows(api, f"fast {long} 1Gi", "fast short 1Gi")
    labels = [obj["metadata"]["labels"][MANAGED_BY] for obj in found]
    assert labels == [f"ext-53f40b57-{long}", "external-provisioner-short"]


def test_capacity_without_the_pods_name_is_refused_at_start(driver, start_sidecar):
    sidecar = start_sidecar(driver, *FLAGS)
    assert sidecar.wait() == 2
    assert "POD_NAME" in sidecar.log and "Traceback" not in sidecar.log


@pytest.mark.parametrize("published", [True, False], ids=["known to be full", "full since the last poll"])
def test_a_pod_and_its_disk_end_up_outside_a_full_zone(
    api, driver, zones, controller_manager, scheduler, start_sidecar, published
):
    api.create(objects.named("CSIDriver", DRIVER, spec={"storageCapacity": True}))
    driver.config.pools["a"] = 0 if published else 10 * GIB
    start_sidecar(driver, *FLAGS, NO_OWNER, "--strict-topology")
    wait_for_rows(api, "fast a 0" if published else "fast a 10Gi", "fast b 20Gi")
    driver.config.pools["a"] = 0

    wish = {"weight": 100, "preference": {"matchExpressions": [{"key": ZONE, "operator": "In", "values": ["a"]}]}}
    likes_a = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": [wish]}}
    claim = api.create(objects.claim("data", "fast"))
    api.create(objects.pod("app", ["data"], affinity=likes_a))

    assert api.wait("Pod", "app", lambda pod: pod["spec"]["nodeName"])["spec"]["nodeName"] == "b-1"
    assert affinity(wait_for_volume(api, claim)) == [{DRIVER_ZONE: ["b"]}]
    assert len(driver.disks()) == 1
    tried = {
        call.accessibility_requirements.preferred[0].segments[DRIVER_ZONE] for call in driver.calls("CreateVolume")
    }
    assert tried == ({"b"} if published else {"a", "b"})
    wait_for_rows(api, "fast a 0", "fast b 19Gi")


async def test_among_600_objects_a_refresh_goes_before_the_poll_and_only_changes_are_written(api, cluster, driver):
    """They fill more than one page of a list. The publisher runs in this process, so its nodes need not be stored."""
    key, names, nodes = driver.config.node_key, ["bronze", "gold", "silver"], [f"n{i:04}" for i in range(200)]
    driver.config.capacity = 10 * GIB
    index = NodeIndex(DRIVER)
    for node in nodes:
        index.set_node(node, NodeFacts({key: node}))
        index.set_registration(node, Registration((key,)))
    api.create_all(map(objects.storage_class, names))
    options = CapacityOptions(CSI, "", "", -1, 1, poll_interval=1, for_immediate=False, first_delay=1, longest_delay=1)
    kubeconfig = config.from_files([cluster.kubeconfig("sidecar")])

    def asked():
        return [request.accessible_topology.segments[key] for request in driver.calls("GetCapacity")]

    assert len(names) * len(nodes) > PAGE_SIZE
    api.create_all(capacity(f"{name}-{node}", name, {key: node}, "10Gi") for name in names for node in nodes)
    hold = driver.hold("GetCapacity")
    async with Client(kubeconfig, fence=None) as client, Driver(str(driver.socket), 60, fence=None) as connection:
        await connection.connect()
        classes = Informer(client, CLASSES, StorageClass, lambda sc: sc)
        classes.items = {sc.metadata.name: sc for sc in await client.list_all(CLASSES, StorageClass)}
        publisher = Publisher(client, connection, classes, index, options)
        running = asyncio.create_task(publisher.run())
        try:
            await asyncio.to_thread(hold.wait)
            driver.config.pools["n0199"] = 9 * GIB
            publisher.refresh("silver", [((key, "n0199"),)])
            hold.release()
            await asyncio.to_thread(driver.wait_for, "GetCapacity", 600, 120)
        finally:
            running.cancel()
            await asyncio.gather(running, return_exceptions=True)

    assert asked()[:12].count("n0199") == 3
    assert sorted(writes(cluster)) == [("update", f"{name}-n0199") for name in sorted(names)]
