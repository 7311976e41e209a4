"""What a dry run logs about claims, against the API server in memory."""

import asyncio
import logging

from provisioner.cli.sidecar import flags
from provisioner.devcluster import objects
from provisioner.devcluster.objects import APPS, DRIVER
from provisioner.kube.api.types import PROVISIONED_BY
from provisioner.sidecar.dry_run.claims import ClaimReporter, _report
from provisioner.sidecar.informers import Informers
from provisioner.sidecar.settings import request_options
from provisioner.volumes.comparison import Difference
from tests.simulation.channel import CALLS
from tests.simulation.controllers import CLAIMS, VOLUMES, volume_name
from tests.simulation.rest import StoreTransport, client_of
from tests.simulation.store import Store
from tests.unit.kube.virtual_time import on_virtual_time


@on_virtual_time
async def test_no_password_among_the_mount_options_is_logged_of_a_request_or_of_a_pv_that_differs(caplog):
    caplog.set_level(logging.INFO, "provisioner")
    store = Store(lambda: "2026-01-01T00:00:00Z")
    store.create("storageclasses", objects.storage_class("share", immediate=True, mountOptions=["password=hunter2"]))
    claim = store.create(CLAIMS, objects.claim("data", "share", driver=DRIVER), APPS)
    client = client_of(StoreTransport(store))
    settings = flags.parse([])
    options = request_options(settings, DRIVER, frozenset(CALLS))
    informers = Informers(client, options, None)
    reporter = ClaimReporter(client, informers, options, settings)
    tasks = [asyncio.create_task(informers.run())]
    await informers.synced()
    tasks.append(asyncio.create_task(reporter.queue.run()))
    await asyncio.sleep(5)
    spec = {
        "claimRef": {key: claim["metadata"][key] for key in ("name", "namespace", "uid")},
        "csi": {"driver": DRIVER, "volumeHandle": "disk"},
        "mountOptions": ["ro", "password=sesame"],
    }
    metadata = {"name": volume_name(claim), "annotations": {PROVISIONED_BY: DRIVER}}
    store.create(VOLUMES, {"metadata": metadata, "spec": spec})
    await asyncio.sleep(5)
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)

    assert "would call CreateVolume" in caplog.text
    assert 'spec.mountOptions is ["ro","password=[hidden]"]' in caplog.text
    assert "hunter2" not in caplog.text and "sesame" not in caplog.text


def test_an_absent_value_is_logged_in_words(caplog):
    _report("pv-1", Difference("spec.csi.fsType", None, "ext4"))
    assert 'spec.csi.fsType is not set, and ours would be "ext4"' in caplog.text


def test_each_difference_says_whether_it_is_intended(caplog):
    caplog.set_level(logging.INFO, "provisioner")
    _report("pv", Difference("spec.nodeAffinity", "a", "b", intention="A flag asks for it."))
    _report("pv", Difference("spec.csi.fsType", "ext4", None))
    intended, unintended = caplog.messages
    assert intended.endswith("This is intended. A flag asks for it.")
    assert unintended.endswith("This difference is not intended.")
