"""A claim's way from the scheduler to a bound PV, and what happens when the driver's answer is of no use."""

from csi_provisioner_drivers.spec import GIB, Status
from grpc import StatusCode

from provisioner.csi import csi_pb2 as pb
from provisioner.devcluster import objects
from provisioner.devcluster.objects import DRIVER, DRIVER_ZONE, SELECTED_NODE, ZONE
from tests.harness import (
    MAP_ZONE,
    affinity,
    eventually,
    handed_claim,
    stays,
    volume_of,
    wait_for_event,
    wait_for_volume,
)
from tests.harness.asking import claim_with_class, places, refusal, requests_for

CLAIM = "PersistentVolumeClaim"


def test_scheduled_pods_get_disks_in_their_zones_and_a_full_zone_is_left(
    api, controller_manager, scheduler, start_driver, start_sidecar
):
    driver = start_driver(pools={"c": 0})
    api.create_all([*objects.zonal_nodes("abc"), objects.storage_class("fast")])
    start_sidecar(driver, MAP_ZONE, "--strict-topology")
    api.create(objects.stateful_set("web", "fast", 2, affinity=objects.apart({"app": "web"})))
    # This pod likes the full zone best, until the sidecar has handed its claim back once.
    api.create_all([objects.claim("late", "fast"), objects.pod("late", ["late"], nodeSelector={"pool": "late"})])
    api.patch("Node", "c-1", {"metadata": {"labels": {"pool": "late"}}})
    refusal(api, api.get(CLAIM, "late"), "RESOURCE_EXHAUSTED")
    api.patch("Node", "c-1", {"spec": {"unschedulable": True}})
    api.patch("Node", "a-1", {"metadata": {"labels": {"pool": "late"}}})

    zones = {}
    for pod, name in {"web-0": "data-web-0", "web-1": "data-web-1", "late": "late"}.items():
        node = api.wait("Pod", pod, lambda found: found["spec"]["nodeName"], timeout=60)["spec"]["nodeName"]
        claim = api.wait(CLAIM, name, lambda found: found["status"]["phase"] == "Bound")
        pv, zones[pod] = volume_of(api, claim), node[0]
        assert affinity(pv) == [{ZONE: [zones[pod]]}]
        [disk] = [disk for disk in driver.disks() if disk.id == pv["spec"]["csi"]["volumeHandle"]]
        assert disk.segments == [{DRIVER_ZONE: zones[pod]}]
    assert ({zones["web-0"], zones["web-1"]}, zones["late"], len(driver.disks())) == ({"a", "b"}, "a", 3)

    api.delete("Pod", "late")
    api.delete(CLAIM, "late")
    api.wait_gone("PersistentVolume", pv["metadata"]["name"])
    assert disk not in driver.disks()


def test_request_and_pv_say_what_the_claim_and_class_say_and_other_claims_are_left_alone(api, driver, start_sidecar):
    parameters = {"tier": "gold", "csi.storage.k8s.io/fstype": "xfs"}
    fast = objects.storage_class("fast", parameters=parameters, mountOptions=["noatime"], reclaimPolicy="Retain")
    api.create_all([*objects.zonal_nodes("ab"), fast])
    strangers = api.create_all(
        [
            handed_claim("not-scheduled", "fast"),
            handed_claim("other-driver", "fast", "a-1", driver="other.example.com"),
            handed_claim("not-handed-over", "fast", "a-1", driver=None),
            handed_claim("bound", "fast", "a-1", volumeName="made-by-hand"),
        ]
    )
    start_sidecar(driver)
    claim = api.create(handed_claim("data", "fast", "b-1", size="1.5Gi"))

    pv = wait_for_volume(api, claim)
    wait_for_event(api, claim, "ProvisioningSucceeded", pv["metadata"]["name"])
    [request], [disk] = driver.calls("CreateVolume"), driver.disks()
    [capability] = request.volume_capabilities
    assert (request.capacity_range.required_bytes, dict(request.parameters)) == (3 * GIB // 2, {"tier": "gold"})
    assert (capability.mount.fs_type, list(capability.mount.mount_flags)) == ("xfs", ["noatime"])
    assert capability.access_mode.mode == pb.VolumeCapability.AccessMode.SINGLE_NODE_MULTI_WRITER
    assert places(request.accessibility_requirements.preferred) == [{DRIVER_ZONE: "b"}, {DRIVER_ZONE: "a"}]
    spec = pv["spec"]
    assert (spec["csi"]["driver"], spec["csi"]["volumeHandle"], spec["csi"]["fsType"]) == (DRIVER, disk.id, "xfs")
    assert (spec["capacity"], spec["mountOptions"]) == ({"storage": "1536Mi"}, ["noatime"])
    assert (spec["persistentVolumeReclaimPolicy"], spec["storageClassName"]) == ("Retain", "fast")
    assert affinity(pv) == [{DRIVER_ZONE: ["b"]}]
    assert [api.events(stranger) for stranger in strangers] == [[]] * len(strangers)


def test_claims_that_cannot_be_served_say_what_to_change_and_stop_no_other(api, driver, start_sidecar):
    api.create_all([*objects.zonal_nodes("a"), objects.storage_class("plain", immediate=True)])
    wide = {f"example.com/{axis}": [str(number) for number in range(100)] for axis in "wxyz"}
    refused = {
        "Did you mean csi.storage.k8s.io/fstype?": claim_with_class(
            api, "typo", parameters={"csi.storage.k8s.io/fsType": "xfs"}
        ),
        "100,000,000 segments; the limit is 20,000": claim_with_class(api, "wide", allowed=[wide]),
        "without one": api.create(handed_claim("picky", "plain", selector={"matchLabels": {"a": "b"}})),
    }
    early = api.create(handed_claim("early", "missing"))
    start_sidecar(driver, "--retry-interval-start=5m")

    wait_for_volume(api, api.create(handed_claim("good", "plain")))
    for text, claim in refused.items():
        assert f"csi-provisioner explain pvc/{claim['metadata']['name']}" in refusal(api, claim, text)
    assert len(driver.calls("CreateVolume")) == 1

    assert wait_for_event(api, early, "ClassNotFound", "class 'missing' does not exist")["type"] == "Warning"
    api.create(objects.storage_class("missing", immediate=True))
    wait_for_volume(api, early)


def test_a_reply_that_makes_no_valid_pv_is_reported_and_waits_for_its_back_off(api, driver, start_sidecar):
    def spoil(method, request, proceed):
        reply = proceed()
        match request.parameters.get("flaw") if method == "CreateVolume" else None:
            case "no-id":
                reply.volume.volume_id = ""
            case "value":
                reply.volume.accessible_topology[0].segments[DRIVER_ZONE] = "rack 7/left"
            case "key":
                reply.volume.accessible_topology[0].segments["no key"] = "a"
            case "small":
                reply.volume.capacity_bytes = 1024
            case "no-size":
                reply.volume.capacity_bytes = 0
        return reply

    driver.hook = spoil
    api.create_all(objects.zonal_nodes("a"))
    told = {"no-id": "no volume id", "value": "'rack 7/left'", "key": "'no key'", "small": "1,024 bytes"}
    claims = {flaw: claim_with_class(api, flaw, parameters={"flaw": flaw}) for flaw in [*told, "no-size"]}
    start_sidecar(driver, "--retry-interval-start=5m")

    for flaw, text in told.items():
        refusal(api, claims[flaw], text)
    assert wait_for_volume(api, claims["no-size"])["spec"]["capacity"] == {"storage": "1Gi"}
    stays(lambda: len(driver.calls("CreateVolume")) == len(claims), 0.5)
    assert len(api.list("PersistentVolume")) == 1
    deleted = {f"pvc-{claim['metadata']['uid']}" for claim in claims.values()} - {disk.name for disk in driver.disks()}
    assert deleted == {f"pvc-{claims['small']['metadata']['uid']}"}


def test_an_invalid_request_is_not_repeated_until_the_claim_changes(api, driver, start_sidecar):
    def refuse_once(method, request, proceed):
        if method == "CreateVolume" and len(driver.calls(method)) == 1:
            raise Status(StatusCode.INVALID_ARGUMENT, "no such tier")
        return proceed()

    driver.hook = refuse_once
    api.create_all(objects.zonal_nodes("a"))
    start_sidecar(driver, "--retry-interval-start=10ms")
    claim = claim_with_class(api, "data")

    refusal(api, claim, "no such tier")
    stays(lambda: len(driver.calls("CreateVolume")) == 1, 0.5)
    api.patch(CLAIM, "data", {"metadata": {"annotations": {"example.com/try": "again"}}})
    wait_for_volume(api, claim)


def test_a_retry_after_an_unknown_outcome_repeats_the_first_request(api, driver, start_sidecar):
    answering = []

    def lose_replies(method, request, proceed):
        reply = proceed()
        if method == "CreateVolume" and request.parameters and not answering:
            raise Status(StatusCode.DEADLINE_EXCEEDED, "slow")
        return reply

    driver.hook = lose_replies
    api.create_all(objects.zonal_nodes("ab"))
    start_sidecar(driver, "--retry-interval-max=100ms")
    claim = claim_with_class(api, "data", "a-1", parameters={"slow": "yes"})
    driver.wait_for("CreateVolume")

    api.create_all(objects.zonal_nodes("c"))
    api.patch(CLAIM, "data", {"metadata": {"annotations": {SELECTED_NODE: "b-1"}}})
    # Once this later claim has its volume, the sidecar has seen both changes.
    wait_for_volume(api, claim_with_class(api, "later", "c-1"))
    seen = len(requests_for(driver, claim))
    eventually(lambda: len(requests_for(driver, claim)) > seen + 1)
    answering.append(True)

    assert affinity(wait_for_volume(api, claim)) == [{DRIVER_ZONE: ["a"]}]
    first, *retries = requests_for(driver, claim)
    assert all(retry == first for retry in retries)


def test_a_good_claim_is_served_before_the_events_of_1000_failing_ones_are_sent(api, driver, start_sidecar):
    def fail(method, request, proceed):
        if method == "CreateVolume" and request.parameters:
            raise Status(StatusCode.INTERNAL, "broken")
        return proceed()

    driver.hook = fail
    api.create_all([*objects.zonal_nodes("a"), objects.storage_class("bad", immediate=True, parameters={"a": "b"})])
    api.create_all(handed_claim(f"bad-{number}", "bad") for number in range(1000))
    # At this rate their 2,000 events take over half an hour.
    sidecar = start_sidecar(driver, "--kube-api-qps=1", "--kube-api-burst=20", "--retry-interval-start=2s")
    eventually(lambda: len({request.name for request in driver.calls("CreateVolume")}) == 1000, 120)

    wait_for_volume(api, claim_with_class(api, "good"), 60)
    sidecar.kill()
    assert 0 < len(api.list("Event", objects.APPS)) < 1000
    api.request("DELETE", api.path(CLAIM))


def test_chosen_annotations_and_labels_reach_the_driver_and_volumes_are_named_after_claims(api, driver, start_sidecar):
    api.create_all([*objects.zonal_nodes("a"), objects.storage_class("fast", parameters={"qos.example.com/iops": "1"})])
    start_sidecar(
        driver,
        "--claim-annotation-prefix=qos.example.com/",
        "--claim-label-prefix=team",
        "--extra-create-metadata",
        "--volume-name-template=${pvc.namespace}-${pvc.name}",
    )
    metadata = {"annotations": {"qos.example.com/iops": "9000", "private": "x"}, "labels": {"team": "db", "app": "y"}}
    claim = api.create(handed_claim("data.main", "fast", "a-1", metadata=metadata))

    name = wait_for_volume(api, claim)["metadata"]["name"]
    assert name == "apps-data-main-" + claim["metadata"]["uid"].replace("-", "")[:16]
    [disk] = driver.disks()
    assert disk.name == name
    assert disk.parameters == {
        "qos.example.com/iops": "1",
        "csi.storage.k8s.io/pvc/annotations/qos.example.com/iops": "9000",
        "csi.storage.k8s.io/pvc/labels/team": "db",
        "csi.storage.k8s.io/pvc/name": "data.main",
        "csi.storage.k8s.io/pvc/namespace": "apps",
        "csi.storage.k8s.io/pv/name": name,
    }

    api.delete(CLAIM, "data.main")
    namesake = wait_for_volume(api, api.create(handed_claim("data.main", "fast", "a-1")))
    assert namesake["spec"]["csi"]["volumeHandle"] != disk.id
