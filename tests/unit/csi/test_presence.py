"""When a driver counts as away, on a virtual clock."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from provisioner.csi import csi_pb2 as pb
from provisioner.csi.connection import PROBE_SECONDS, SILENT_SECONDS, Driver
from provisioner.csi.errors import CallFailed
from tests.unit.csi.scripted_channel import ScriptedChannel
from tests.unit.kube.virtual_time import now, on_virtual_time


@asynccontextmanager
async def supervised(timeout=10):
    """`driver.returns` gets the time of each return from an absence."""
    channel = ScriptedChannel()
    driver = Driver("socket", timeout, channel=channel)
    driver.returns = []
    driver.return_listeners.append(lambda: driver.returns.append(now()))
    await driver.connect()
    task = asyncio.create_task(driver.supervise())
    yield driver, channel
    task.cancel()
    await asyncio.wait([task])


async def create(driver):
    return await driver.call("CreateVolume", b"", pb.CreateVolumeResponse)


@on_virtual_time
async def test_a_call_to_an_absent_driver_fails_at_once_and_is_not_sent_later():
    async with supervised() as (driver, channel):
        channel.stop()
        await asyncio.sleep(1)
        with pytest.raises(CallFailed) as raised:
            await create(driver)
        assert (now(), raised.value.sent) == (1, False)
        channel.start()
        assert await driver.wait_if_away("CreateVolume")
        assert len(driver.returns) == 1 and "CreateVolume" not in channel.received


@on_virtual_time
async def test_a_frozen_driver_is_away_without_any_call_and_present_when_it_thaws():
    async with supervised() as (driver, channel):
        channel.thawed.clear()
        await driver.wait_until_away_for(0)
        assert now() == PROBE_SECONDS + SILENT_SECONDS and not driver.present
        channel.thawed.set()
        await asyncio.sleep(1)
        assert driver.present


@on_virtual_time
async def test_a_driver_that_is_idle_or_fails_its_probes_is_present():
    async with supervised() as (driver, channel):
        await asyncio.sleep(3600)
        channel.probe_error = "FAILED_PRECONDITION"
        await asyncio.sleep(3600)
        assert driver.present and not driver.returns and channel.received.count("Probe") > 700


@pytest.mark.parametrize(("timeout", "seconds", "calls"), [(120, 100, 1), (600, 20, 25)], ids=["slow", "backlog"])
@on_virtual_time
async def test_a_driver_with_one_thread_is_present_while_its_probe_waits_behind_calls(timeout, seconds, calls):
    async with supervised(timeout) as (driver, channel):
        channel.call_seconds = seconds
        await asyncio.gather(*(create(driver) for _ in range(calls)))
        await asyncio.sleep(1)
        assert driver.present and not driver.returns


@on_virtual_time
async def test_a_driver_that_answers_calls_is_present_though_its_probe_hangs():
    async with supervised() as (driver, channel):
        channel.probe_hangs = True
        for _ in range(20):
            await asyncio.sleep(15)
            await create(driver)
        assert not driver.returns


@on_virtual_time
async def test_a_pause_of_the_sidecar_is_not_held_against_the_driver():
    async with supervised() as (driver, channel):
        channel.thawed.clear()
        await asyncio.sleep(PROBE_SECONDS + 1)
        asyncio.get_running_loop().skip(3600)
        await asyncio.sleep(1)  # The timers fire before the answer is read.
        assert driver.present


@on_virtual_time
async def test_short_absences_do_not_add_up():
    async with supervised() as (driver, channel):
        waiting = asyncio.create_task(driver.wait_until_away_for(15))
        for _ in range(3):
            channel.stop()
            await asyncio.sleep(10)
            channel.start()
            await asyncio.sleep(2)
        assert not waiting.done()
        channel.stop()
        await waiting
        assert now() == 3 * 12 + 15


@on_virtual_time
async def test_a_long_timeout_does_not_hide_a_frozen_driver_once_its_calls_have_ended():
    async with supervised(timeout=600) as (driver, channel):
        await create(driver)
        channel.thawed.clear()
        await driver.wait_until_away_for(0)
        assert now() == PROBE_SECONDS + SILENT_SECONDS


@on_virtual_time
async def test_a_wait_for_a_driver_that_stays_away_fails_as_a_call_that_was_not_sent():
    async with supervised() as (driver, channel):
        channel.stop()
        await asyncio.sleep(1)
        with pytest.raises(CallFailed) as raised:
            await driver.wait_if_away("DeleteVolume")
        assert (now(), raised.value.sent) == (11, False)
