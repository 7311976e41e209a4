"""Secrets go to the driver and nowhere else."""

import base64
import json

from csi_provisioner_drivers.spec import Status
from grpc import StatusCode

from provisioner.devcluster import objects
from tests.harness import eventually, handed_claim, release, wait_for_event, wait_for_volume
from tests.harness.asking import claim_with_class, refusal

PASSWORD = "correct-horse-battery-staple"


def secret_parameters(use, name, namespace="${pvc.namespace}"):
    return {f"csi.storage.k8s.io/{use}-secret-name": name, f"csi.storage.k8s.io/{use}-secret-namespace": namespace}


def test_a_secret_that_the_driver_quotes_reaches_no_log_event_pv_journal_or_metric(api, start_driver, start_sidecar):
    driver, quoting = start_driver(topology=False, secrets={"password": PASSWORD}), {"CreateVolume", "DeleteVolume"}

    def quote(method, request, proceed):
        if method in quoting:
            raise Status(StatusCode.UNAVAILABLE, f"cannot serve {request}")
        return proceed()

    driver.hook = quote
    api.create(objects.named("Secret", "data-key", objects.APPS, stringData={"password": PASSWORD}))
    sidecar = start_sidecar(driver, "-v=10", "--retry-interval-max=100ms")
    parameters = secret_parameters("provisioner", "${pvc.name}-key") | secret_parameters("node-stage", "${pv.name}")
    claim = claim_with_class(api, "data", parameters=parameters)

    refusal(api, claim, "[secret]")
    journal = api.list("Lease", objects.CSI)
    assert "data-key" in json.dumps(journal)
    quoting.remove("CreateVolume")
    pv = wait_for_volume(api, claim)
    assert pv["spec"]["csi"]["nodeStageSecretRef"] == {"name": pv["metadata"]["name"], "namespace": objects.APPS}
    assert not driver.disks()[0].parameters
    release(api, claim, pv)
    wait_for_event(api, pv, "VolumeFailedDelete", "[secret]")
    quoting.clear()
    eventually(lambda: not driver.disks())

    everything = json.dumps([journal, pv, api.list("Event"), sidecar.log, sidecar.http("/metrics")])
    assert PASSWORD not in everything and base64.b64encode(PASSWORD.encode()).decode() not in everything


def test_a_secret_that_cannot_be_had_is_named_and_costs_only_its_claims(api, permissions, start_driver, start_sidecar):
    driver = start_driver(topology=False)
    api.create(objects.named("Secret", "binary", objects.APPS, data={"key": base64.b64encode(b"\xff\xfe").decode()}))
    chosen = secret_parameters("provisioner", "${pvc.annotations['example.com/secret']}")
    api.create(objects.storage_class("chosen", immediate=True, parameters=chosen))
    start_sidecar(driver, "--retry-interval-max=200ms")

    def claim_naming(name, secret):
        return api.create(handed_claim(name, "chosen", metadata={"annotations": {"example.com/secret": secret}}))

    late = claim_naming("late", "late")
    refusal(api, late, "The Secret apps/late, which the driver's calls need, does not exist")
    refusal(api, claim_naming("binary", "binary"), "The key key of Secret apps/binary is not UTF-8")
    refusal(api, claim_naming("path", "../csi/admin"), "not a valid name")
    refusal(api, api.create(handed_claim("silent", "chosen")), "Add that annotation to the claim")
    permissions.withhold("secrets")
    refusal(api, late, "No permission to get secrets in namespace apps")
    wait_for_volume(api, claim_with_class(api, "plain"))

    api.create(objects.named("Secret", "late", objects.APPS, stringData={"user": "żółw", "empty": ""}))
    permissions.restore()
    wait_for_volume(api, late)
    assert [dict(request.secrets) for request in driver.calls("CreateVolume")] == [{}, {"user": "żółw", "empty": ""}]
