"""What a dry run logs about claims, against the API server in memory."""

import asyncio
import logging

from provisioner.cli.sidecar import flags
from provisioner.devcluster.objects import DRIVER
from provisioner.sidecar.dry_run.claims import ClaimReporter, _report
from provisioner.sidecar.informers import Informers
from provisioner.sidecar.settings import request_options
from provisioner.volumes.comparison import Difference
from tests.simulation.channel import CALLS, SERVICES
from tests.simulation.history import play
from tests.simulation.rest import StoreTransport, client_of


def test_the_logged_request_hides_mount_options_which_may_hold_a_password(caplog):
    async def plot(world):
        world.store.patch("storageclasses", "good", {"mountOptions": ["password=hunter2"]})
        world.create_claim()
        client = client_of(StoreTransport(world.store))
        settings = flags.parse([])
        options = request_options(settings, DRIVER, frozenset({*CALLS, *SERVICES}))
        informers = Informers(client, options, None)
        reporter = ClaimReporter(client, informers, options, settings)
        tasks = [asyncio.create_task(informers.run())]
        await informers.synced()
        tasks.append(asyncio.create_task(reporter.queue.run()))
        await asyncio.sleep(5)

    caplog.set_level(logging.INFO, "provisioner")
    assert play(plot) is None
    assert "would call CreateVolume" in caplog.text
    assert "hunter2" not in caplog.text


def test_an_absent_value_is_logged_in_words(caplog):
    _report("pv-1", Difference("spec.csi.fsType", None, "ext4"))
    assert 'spec.csi.fsType is not set, and ours would be "ext4"' in caplog.text
