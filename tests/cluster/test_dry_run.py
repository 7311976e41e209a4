"""A dry run beside a sidecar that does the work."""

import json

import yaml

from provisioner.devcluster import objects
from provisioner.devcluster.processes import free_port
from tests.harness import eventually, handed_claim, release, wait_for_volume
from tests.harness.asking import places
from tests.harness.manifests import DEPLOY

READING_CALLS = {"Probe", "GetPluginInfo", "GetPluginCapabilities", "ControllerGetCapabilities"}


def test_a_dry_run_says_what_it_would_do_compares_what_the_other_does_and_changes_nothing(
    api, cluster, permissions, start_driver, start_sidecar
):
    """The other sidecar has its own user and driver, so that all that the audit log and `ours` see is the dry run's."""
    ours, theirs = start_driver(), start_driver()
    secret = {
        "csi.storage.k8s.io/provisioner-secret-name": "key",
        "csi.storage.k8s.io/provisioner-secret-namespace": "csi",
    }
    api.create(objects.named("Secret", "key", objects.CSI, stringData={"password": "hunter2"}))
    api.create_all(objects.zonal_nodes("ab"))
    api.create(objects.storage_class("typed", parameters={"csi.storage.k8s.io/fstype": "ext4", **secret}))
    api.create(objects.storage_class("plain"))
    api.create(objects.storage_class("broken", parameters={"csi.storage.k8s.io/unknown": "1"}))
    waiting = api.create(handed_claim("waiting", "typed", "b-1"))
    api.create(handed_claim("refused", "broken", "a-1"))
    permissions.withhold("leases", "list")

    port = free_port()
    flags = ["--leader-election", "--topology-translation=off"]
    own_flags = ["--dry-run", f"--dry-run-endpoint=127.0.0.1:{port}", "--default-fstype=xfs"]
    dry = start_sidecar(ours, *flags, *own_flags, "--enable-capacity", "--capacity-ownerref-level=-1")
    dry.wait_for_log("Claim apps/waiting: would call CreateVolume")
    dry.wait_for_log("Claim apps/refused: would refuse it")
    dry.wait_for_log("Checked ")
    assert "may not list leases.coordination.k8s.io in namespace csi" in dry.log
    assert dry.http("/healthz") == (0, ""), "--http-endpoint belongs to the other sidecar"
    dry.port = port
    eventually(lambda: dry.http("/readyz") == (200, "ok"))
    [line] = [line for line in dry.log.splitlines() if "apps/waiting" in line]
    request = json.loads(line.partition("CreateVolume with ")[2])

    start_sidecar(theirs, *flags, kubeconfig=cluster.kubeconfig("admin"))
    same = wait_for_volume(api, waiting)
    [sent] = theirs.calls("CreateVolume")
    assert request["name"] == sent.name
    assert request["capacityRange"] == {"requiredBytes": str(sent.capacity_range.required_bytes)}
    preferred = [place["segments"] for place in request["accessibilityRequirements"]["preferred"]]
    assert preferred == places(sent.accessibility_requirements.preferred)
    different = wait_for_volume(api, api.create(handed_claim("later", "plain", "a-1")))
    dry.wait_for_log(f"PV {same['metadata']['name']}: we would have written the same")
    name = different["metadata"]["name"]
    dry.wait_for_log(f'PV {name}: spec.csi.fsType is not set, and ours would be "xfs"')
    release(api, waiting, same)
    dry.wait_for_log(f"would delete it and its disk {same['spec']['csi']['volumeHandle']}")

    def count(name, **labels):
        return dry.metric(f"csi_provisioner_dry_run_{name}", **labels)

    assert [count("actions_total", action=action) for action in ("create", "refuse", "delete")] == [2, 1, 1]
    assert [count("volumes_total", result=result) for result in ("same", "different", "not_compared")] == [1, 1, 0]
    assert count("differences_total") == count("differences_total", field="spec.csi.fsType", intended="false") == 1
    assert count("missing_permissions") == count("missing_permissions", severity="warning") == 1
    assert dry.stop() == 0
    assert "hunter2" not in dry.log and "Traceback" not in dry.log

    requests = {(request.verb, request.resource) for request in cluster.requests()}
    assert ("get", "secrets") in requests
    assert {request for request in requests if request[0] not in ("get", "list", "watch")} == {
        ("create", "selfsubjectaccessreviews")
    }
    assert ours.methods() == READING_CALLS


def test_the_patch_adds_one_container_and_leaves_the_others_alone(api):
    containers = [{"name": "plugin", "image": "vendor/driver:1"}, {"name": "csi-provisioner", "image": "theirs:v6"}]
    pod = {"containers": containers, "volumes": [{"name": "socket-dir", "emptyDir": {}}]}
    labels = {"app": "driver"}
    spec = {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}}
    before = api.create(objects.named("Deployment", "controller", spec=spec))["spec"]["template"]["spec"]

    patch = yaml.safe_load((DEPLOY / "dry-run/patch.yaml").read_text())
    headers = {"Content-Type": "application/strategic-merge-patch+json"}
    after = api.request("PATCH", api.path("Deployment", "controller"), patch, headers)["spec"]["template"]["spec"]
    [added] = [container for container in after["containers"] if container not in before["containers"]]
    assert "--dry-run" in added["args"]
    after["containers"].remove(added)
    assert after == before
