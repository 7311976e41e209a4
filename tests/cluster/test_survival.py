"""Outages of the driver and of the API server end in a volume, not in an exit."""

import asyncio
import signal

import pytest

from provisioner.devcluster import objects
from provisioner.devcluster.client import identity
from provisioner.devcluster.objects import CSI
from provisioner.kube import client, config
from provisioner.kube.api import resources
from provisioner.kube.api.types import StorageClass
from provisioner.kube.informer import Informer
from tests.harness import eventually, handed_claim, journal, release, volume_of, wait_for_event, wait_for_volume


@pytest.fixture(autouse=True)
def _storage(api):
    api.create_all([*objects.zonal_nodes("a"), objects.storage_class("fast", immediate=True)])


def provisioned(api, name):
    claim = api.create(handed_claim(name, "fast"))
    return claim, wait_for_volume(api, claim, timeout=60)


def test_work_goes_on_when_the_driver_comes_back_unchanged(api, driver, start_sidecar):
    sidecar = start_sidecar(driver)
    old = provisioned(api, "old")
    held = driver.hold("CreateVolume", after=True)
    cut_off = api.create(handed_claim("cut-off", "fast"))
    held.wait()
    driver.stop()
    held.release()
    api.create(handed_claim("meanwhile", "fast"))
    release(api, *old)
    wait_for_event(api, cut_off, "ProvisioningFailed", "The same request is sent again")

    driver.start()
    api.wait_gone(*identity(old[1]))
    eventually(lambda: journal.balanced(api, driver, 2))
    assert sidecar.running

    driver.stop()
    driver.config.name = "other.csi.example.com"
    driver.start()
    assert sidecar.wait() != 0
    assert "came back as other.csi.example.com" in sidecar.log


def test_a_reply_that_arrives_while_the_api_server_is_down_gets_its_pv(api, cluster, driver, start_sidecar):
    sidecar = start_sidecar(driver, "--retry-interval-max=500ms")
    held = driver.hold("CreateVolume", after=True)
    during = api.create(handed_claim("during", "fast"))
    held.wait()
    cluster.apiserver.kill()
    held.release()
    sidecar.wait_for_log("Cannot watch persistentvolumes")
    cluster.apiserver.start()

    wait_for_volume(api, during)
    provisioned(api, "after")
    eventually(lambda: journal.balanced(api, driver, 2))
    assert sidecar.running
    assert sidecar.metric("csi_provisioner_journal_durable") == 1
    assert sidecar.metric("csi_provisioner_journal_unprotected_calls_total") == 0


def test_refusals_and_lost_answers_at_every_step_cost_only_time(api, driver, proxy, start_sidecar):
    steps = [("create", "leases"), ("update", "leases")]
    steps += [(verb, "persistentvolumes") for verb in ("create", "get", "delete", "patch")]
    rules = [proxy.refuse("list", "leases", 503, times=1), proxy.refuse("get", "leases", 503, times=1)]
    for verb, resource in steps:
        rules += [
            proxy.refuse(verb, resource, 429, retry_after=0, times=1),
            proxy.refuse(verb, resource, 503, times=1),
            proxy.refuse(verb, resource, 500, times=1, after=True),
        ]
    rules += [proxy.drop("update", "leases", times=1, after=True), proxy.refuse("list", "nodes", 502, times=1)]
    sidecar = start_sidecar(driver, "--retry-interval-max=100ms", kubeconfig=proxy.kubeconfig)

    claim, pv = provisioned(api, "data")
    eventually(lambda: journal.balanced(api, driver, 1))
    release(api, claim, pv)
    eventually(lambda: journal.balanced(api, driver, 0))
    assert all(rule.reached for rule in rules)
    assert len(driver.calls("DeleteVolume")) == 1
    assert sidecar.running
    assert "Traceback" not in sidecar.log


def test_the_refusals_of_a_starting_api_server_do_not_switch_the_journal_off(api, driver, proxy, start_sidecar):
    starting = proxy.refuse(None, None, 403)
    sidecar = start_sidecar(driver, kubeconfig=proxy.kubeconfig)
    sidecar.wait_for_log("persistentvolumeclaims")
    starting.lift()

    provisioned(api, "data")
    assert sidecar.metric("csi_provisioner_journal_durable") == 1
    assert sidecar.metric("csi_provisioner_journal_unprotected_calls_total") == 0


def test_what_happened_behind_an_expired_watch_is_found(api, driver, proxy, start_sidecar):
    start_sidecar(driver, kubeconfig=proxy.kubeconfig)
    old = provisioned(api, "data")
    watched = ("persistentvolumeclaims", "persistentvolumes")
    for resource in watched:
        proxy.silence(resource)
    release(api, *old)
    namesake = api.create(handed_claim("data", "fast"))
    for resource in watched:
        proxy.expire(resource)

    wait_for_volume(api, namesake)
    eventually(lambda: journal.balanced(api, driver, 1))


async def test_a_watch_that_goes_silent_is_replaced(api, proxy, caplog):
    async with client.Client(config.from_files([proxy.kubeconfig]), fence=None, watch_silence=1) as kube:
        cache = Informer(kube, resources.CLASSES, StorageClass, lambda found: found.provisioner)
        running = asyncio.create_task(cache.run())
        try:
            await asyncio.to_thread(proxy.silence, "storageclasses")
            api.create(objects.storage_class("unheard"))
            await asyncio.to_thread(eventually, lambda: "unheard" in cache.items)
        finally:
            running.cancel()
            await asyncio.gather(running, return_exceptions=True)
    assert len(proxy.seen("watch", "storageclasses")) > 1
    assert len(proxy.seen("list", "storageclasses")) == 1
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_a_rotated_token_is_read_as_soon_as_the_old_one_is_refused(
    api, cluster, driver, proxy, start_sidecar, tmp_path
):
    subjects = [{"kind": "ServiceAccount", "name": "next", "namespace": CSI}]
    api.create(objects.named("ServiceAccount", "next", CSI))
    for kind, namespace in (("ClusterRole", None), ("Role", CSI)):
        role = {"kind": kind, "name": "sidecar"}
        api.create(objects.named(f"{kind}Binding", "next", namespace, roleRef=role, subjects=subjects))
    old, new, file = cluster.tokens["sidecar"], cluster.service_account_token("next", CSI), tmp_path / "token"
    file.write_text(old)
    sidecar = start_sidecar(driver, kubeconfig=cluster.kubeconfig({"tokenFile": str(file)}, server=proxy.url))
    provisioned(api, "before")

    file.write_text(new + "\n")
    proxy.refuse(None, None, 401, when=lambda call: call.token == old)
    provisioned(api, "after")
    assert [call.token for call in proxy.seen("create", "persistentvolumes") if call.status == 201] == [old, new]
    assert old not in sidecar.log
    assert new not in sidecar.log


def test_a_waiting_claim_is_told_of_a_missing_permission_and_served_when_it_comes(
    api, driver, permissions, start_sidecar
):
    permissions.withhold("csinodes")
    claim = api.create(handed_claim("data", "fast"))
    sidecar = start_sidecar(driver)
    wait_for_event(api, claim, "ProvisioningFailed", "list csinodes")
    assert "list csinodes" in sidecar.log
    assert not driver.calls("CreateVolume")

    permissions.restore()
    wait_for_volume(api, claim)


def test_sigterm_lets_calls_in_flight_finish_and_starts_no_others(api, driver, start_sidecar):
    sidecar = start_sidecar(driver, "--timeout=1m")
    old = provisioned(api, "old")
    holds = [driver.hold(method) for method in ("CreateVolume", "DeleteVolume")]
    in_flight = api.create(handed_claim("in-flight", "fast"))
    release(api, *old)
    for held in holds:
        held.wait()

    sidecar.signal(signal.SIGTERM)
    sidecar.wait_for_log("Stopping")
    late = api.create(handed_claim("late", "fast"))
    for held in holds:
        held.release()
    assert sidecar.wait() == 0
    assert journal.balanced(api, driver, 1)
    assert volume_of(api, in_flight)
    assert not volume_of(api, late)


def test_a_call_that_times_out_after_sigterm_is_left_to_the_next_run(api, driver, start_sidecar):
    sidecar = start_sidecar(driver, "--timeout=1s")
    held = driver.hold("CreateVolume", after=True)
    claim = api.create(handed_claim("data", "fast"))
    held.wait()
    assert sidecar.stop() == 0
    assert journal.entries(api, claim)

    held.release()
    sidecar.start()
    eventually(lambda: journal.balanced(api, driver, 1))
