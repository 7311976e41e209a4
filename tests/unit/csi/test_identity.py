"""Who the driver is, at the first contact and after a restart, and what is passed on of each call."""

import asyncio

import pytest

from provisioner.csi import csi_pb2 as pb
from provisioner.csi.connection import DENIED_SECONDS, Driver, ReadOnlyDriver
from provisioner.csi.errors import CallFailed, Denied, NotReady
from provisioner.errors import UsageError
from tests.simulation.scenarios import simulated
from tests.unit.csi.scripted_channel import ScriptedChannel
from tests.unit.kube.virtual_time import now, on_virtual_time

CLONES = pb.ControllerGetCapabilitiesResponse(capabilities=[{"rpc": {"type": "CLONE_VOLUME"}}, {}])


class Channel(ScriptedChannel):
    """`replies` has, by method, a message or the code of a failure."""

    def __init__(self, **replies):
        super().__init__()
        self.replies = replies

    async def send(self, method, request, timeout):
        usual = await super().send(method, request, timeout)
        reply = self.replies.get(method)
        if isinstance(reply, str):
            raise CallFailed(method, reply, "wrong password swordfish")
        return usual if reply is None else reply.SerializeToString()


async def connected(kind=Driver, **replies):
    channel = Channel(**replies)
    driver = kind("socket", channel=channel)
    await driver.connect()
    return driver, channel


@on_virtual_time
async def test_the_identity_has_the_capabilities_of_the_plugin_and_of_its_controller():
    plugin = pb.GetPluginCapabilitiesResponse(capabilities=[{"service": {"type": "CONTROLLER_SERVICE"}}])
    driver, _ = await connected(GetPluginCapabilities=plugin, ControllerGetCapabilities=CLONES)
    assert driver.identity.capabilities == {"CONTROLLER_SERVICE", "CLONE_VOLUME"}


@pytest.mark.parametrize("probe", [pb.ProbeResponse(ready={"value": False}), "FAILED_PRECONDITION"])
@on_virtual_time
async def test_a_driver_is_waited_for_until_its_probe_says_that_it_is_ready(probe):
    channel = Channel(Probe=probe)
    driver = Driver("socket", channel=channel)
    connecting = asyncio.create_task(driver.connect())
    await asyncio.sleep(5)
    assert not driver.present and set(channel.received) == {"Probe"}
    channel.replies["Probe"] = pb.ProbeResponse(ready={"value": True})
    await connecting
    assert driver.present and now() < 5.5


@pytest.mark.parametrize(
    ("replies", "text"),
    [
        ({"ControllerGetCapabilities": "UNIMPLEMENTED"}, "not the socket of a CSI controller"),
        ({"GetPluginInfo": pb.GetPluginInfoResponse()}, "gives no name"),
    ],
)
@on_virtual_time
async def test_what_waiting_cannot_mend_ends_the_wait(replies, text):
    with pytest.raises(UsageError, match=text):
        await asyncio.wait_for(connected(**replies), 1)


@pytest.mark.parametrize(
    ("replies", "text"),
    [
        ({"GetPluginInfo": pb.GetPluginInfoResponse(name="other")}, "came back as other .changed capabilities: none"),
        ({"ControllerGetCapabilities": CLONES}, "changed capabilities: CLONE_VOLUME"),
    ],
)
@on_virtual_time
async def test_a_driver_that_comes_back_as_another_is_never_present(replies, text):
    driver, channel = await connected()
    supervising = asyncio.create_task(driver.supervise())
    channel.stop()
    await asyncio.sleep(1)
    channel.replies = replies
    channel.start()
    with pytest.raises(UsageError, match=text):
        await asyncio.wait_for(supervising, 1)
    assert not driver.present


@pytest.mark.parametrize("kind", [Driver, ReadOnlyDriver])
@on_virtual_time
async def test_each_call_is_observed_with_its_status_and_its_error_holds_no_secret(kind):
    driver, channel = await connected(kind)
    seen = []
    driver.observe = lambda _method, code, _seconds, migrated: seen.append((code, migrated))
    await driver.call("GetCapacity", b"", pb.GetCapacityResponse)
    channel.replies["GetCapacity"] = "PERMISSION_DENIED"
    with pytest.raises(CallFailed, match=r"wrong password \[secret\]$"):
        await driver.call("GetCapacity", b"", pb.GetCapacityResponse, ["swordfish"], migrated=True)
    assert seen == [("OK", False), ("PermissionDenied", True)]


@on_virtual_time
async def test_a_read_only_call_waits_for_an_absent_driver_but_only_as_long_as_a_call_may_take():
    driver = ReadOnlyDriver("socket", 7, channel=Channel())
    with pytest.raises(CallFailed) as raised:
        await driver.call("GetCapacity", b"", pb.GetCapacityResponse)
    assert (now(), raised.value.sent, raised.value.answered, raised.value.final) == (7, False, False, False)
    await driver.connect()
    assert not await driver.wait_if_away("GetCapacity")


@on_virtual_time
async def test_a_probe_counts_as_answered_unless_it_times_out():
    driver, channel = await connected()
    assert await driver.answers_probe()
    channel.probe_error = "FAILED_PRECONDITION"
    assert await driver.answers_probe()
    channel.probe_hangs = True
    assert not await driver.answers_probe()


@on_virtual_time
async def test_a_driver_that_refuses_calls_is_present_though_its_probe_hangs():
    driver, channel = await connected(GetCapacity="INTERNAL")
    supervising = asyncio.create_task(driver.supervise())
    channel.probe_hangs = True
    for _ in range(10):
        await asyncio.sleep(15)
        with pytest.raises(CallFailed, match="INTERNAL"):
            await driver.call("GetCapacity", b"", pb.GetCapacityResponse)
    supervising.cancel()
    await asyncio.wait([supervising])


@simulated
async def test_the_wait_warns_now_and_then_and_ends_only_when_the_socket_stays_closed_to_us(world, caplog):
    async def refuse():
        raise NotReady("nothing listens there") if 5 < now() < 15 else Denied("permission denied")

    channel = Channel()
    channel.open = refuse
    with pytest.raises(UsageError, match="permission denied"):
        await asyncio.wait_for(Driver("socket", channel=channel).connect(), 60)
    assert now() == pytest.approx(15 + DENIED_SECONDS, abs=0.5)
    assert caplog.text.count("Waiting for the driver") == 3
