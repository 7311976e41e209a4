"""The checks of a sidecar's image version, limits, probes and command."""

import pytest

from provisioner.devcluster import objects, permissions
from provisioner.devcluster.objects import CSI, named, storage_class
from tests.unit.diagnose.scenes import controller, volume

VSPHERE = "csi.vsphere.vmware.com"
LEADER_PATH = "/healthz/leader-election"


def sidecar(*args, image="csi-provisioner:v6.0.0", **fields):
    made = controller(*args)
    made["spec"]["template"]["spec"]["containers"][1] |= {"image": f"registry.example:5000/{image}", **fields}
    return made


def severities(ran, check):
    return [one["severity"] for one in ran.json["findings"] if one["check"] == check]


@pytest.mark.parametrize(
    ("tag", "args", "advised"),
    [
        ("v5.0.1", [], []),
        ("0.1.0", [], []),
        ("v4.0.1", [], ["Topology=false"]),
        ("v4", [], ["Topology=false"]),
        (f"v4.0.1-eks-1-30-2@sha256:{'0' * 64}", [], ["Topology=false"]),
        ("v4.0.1", ["--feature-gates=Topology=true"], []),
        ("v4.0.1", ["--feature-gates", "Topology=false"], []),
        ("3.6.4", [], ["conversion=false", "Topology=false"]),
        ("v3.6.4", ["--prevent-volume-mode-conversion"], ["Topology=false"]),
        ("v1.6.0", [], ["fstype=ext4", "conversion=false", "Topology=false"]),
    ],
)
def test_a_changed_default_is_named_unless_the_flag_is_given(ask, tag, args, advised):
    remedies = str(ask([sidecar(*args, image=f"csi-provisioner:{tag}")], "doctor").json["findings"])
    assert [flag for flag in ("fstype=ext4", "conversion=false", "Topology=false") if flag in remedies] == advised


@pytest.mark.parametrize("image", ["csi-provisioner:latest", "ose-csi-external-provisioner:v4.14"])
def test_an_image_that_does_not_tell_its_version_gets_a_note(ask, image):
    ran = ask([sidecar(image=image)], "doctor")
    assert not ran.json["findings"] and any("does not tell its version" in note for note in ran.json["notes"])


@pytest.mark.parametrize(
    ("image", "may_be_fork"),
    [
        ("sig-storage/csi-provisioner:v6.0.0", False),
        (f"mirror/sig-storage/csi-provisioner:v6.0.0@sha256:{'0' * 64}", False),
        ("csi-provisioner:0.1.0", False),
        ("acs/csi-provisioner:v6.0.0", True),
        ("sig-storage/csi-provisioner:v6.0.0-e7da67e52-aliyun", True),
    ],
)
def test_an_image_that_may_be_a_fork_gets_no_tick(ask, image, may_be_fork):
    ran = ask([sidecar(image=image), *permissions.stock(f"system:serviceaccount:{CSI}:provisioner")], "doctor")
    assert any("is not upstream's" in note for note in ran.json["notes"]) == may_be_fork
    assert (ran.status, ran.json["confirmed"]) == (0, not may_be_fork)


def test_vsphere_without_zones_fails_until_the_gate_is_turned_off(ask):
    old = sidecar(image="csi-provisioner:v4.0.1")
    flat = objects.node("n", {}, [], VSPHERE)
    assert ask([old, *flat], "doctor").status == 1
    assert ask([old, *flat], "doctor", "--feature-gates=Topology=false").status == 0
    assert ask([old, *objects.zonal_nodes("a", driver=VSPHERE)], "doctor").status == 0


def test_attributes_classes_are_mentioned_only_where_a_claim_names_one(ask):
    v5 = sidecar(image="csi-provisioner:v5.3.0")
    claim = objects.claim("data", "", volumeName="pv", volumeAttributesClassName="gold")
    assert severities(ask([v5], "doctor"), "version") == []
    assert severities(ask([v5, claim], "doctor"), "version") == ["warning"]


def probe(path=LEADER_PATH, port="http", **timing):
    return {"httpGet": {"path": path, "port": port}, **timing}


def limited(**limits):
    return {"resources": {"limits": limits}}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (limited(memory="24Mi"), ["problem"]),
        (limited(memory=30_000_000), ["problem"]),
        (limited(memory="64Mi"), ["warning"]),
        (limited(memory="0.25Gi", cpu=1), []),
        ({"resources": {"requests": {"memory": "10Mi", "cpu": "1m"}}}, []),
        (limited(cpu="10m"), ["warning"]),
        (limited(cpu="10m") | {"livenessProbe": probe()}, ["problem", "warning"]),
        (limited(cpu=0.01) | {"livenessProbe": probe(port=8080)}, ["problem", "warning"]),
        (limited(cpu="10m") | {"livenessProbe": probe(port=9808)}, ["warning"]),
        (limited(cpu="10m") | {"livenessProbe": probe(), "startupProbe": probe(failureThreshold=30)}, ["warning"]),
        (limited(cpu="100m") | {"livenessProbe": probe(failureThreshold=1)}, ["problem"]),
        (limited(cpu="100m") | {"livenessProbe": probe(failureThreshold=1, initialDelaySeconds=10)}, []),
        ({"readinessProbe": probe("/debug/pprof")}, ["problem"]),
        ({"readinessProbe": probe("/metrics")}, []),
        ({"command": ["/usr/local/bin/csi-provisioner"]}, ["problem"]),
        ({"command": ["/csi-provisioner"]}, []),
    ],
)
def test_the_container_must_leave_the_sidecar_enough(ask, fields, expected):
    ports = [{"name": "http", "containerPort": 8080}]
    ran = ask([sidecar("--http-endpoint=:8080", ports=ports, **fields)], "doctor")
    assert severities(ran, "container") == expected
    assert ran.json["sidecars"][0]["containerOk"] == ("problem" not in expected)


def test_the_memory_that_is_needed_grows_with_the_cluster(ask):
    tight = sidecar(**limited(memory="90Mi"))
    assert severities(ask([tight], "doctor"), "container") == []
    assert severities(ask([tight, *(volume(f"v{n}") for n in range(5000))], "doctor"), "container") == ["warning"]


def test_a_limit_that_is_no_quantity_is_refused_with_its_place(ask):
    ran = ask([sidecar(**limited(memory="24MB"))], "doctor")
    assert ran.status == 2 and "limits.memory" in ran.err


@pytest.mark.parametrize(
    ("cluster", "expected"),
    [
        ([], ["warning"]),
        ([named("CSIDriver", objects.DRIVER, spec={})], ["warning"]),
        (objects.node("n", {}, []), []),
        (objects.zonal_nodes("a"), ["problem"]),
    ],
)
def test_node_permissions_are_demanded_only_of_a_driver_known_to_have_topology(ask, cluster, expected):
    roles = permissions.stock(f"system:serviceaccount:{CSI}:provisioner", [("nodes", "watch")])
    assert severities(ask([sidecar(), *roles, *cluster], "doctor"), "permissions") == expected


def test_a_chart_without_a_sidecar_is_not_passed(ask):
    ran = ask([named("ConfigMap", "settings", CSI), storage_class("longhorn", "driver.longhorn.io")], "doctor")
    assert ran.status == 1 and ran.json["summary"].startswith("Nothing was checked")
