"""What goes with a CreateVolume call: its slot, its event, and the text of its error."""

import asyncio

from provisioner.csi.errors import CallFailed
from provisioner.sidecar.claims import calls
from tests.simulation.scenarios import messages, script, simulated
from tests.simulation.world import Mode


@simulated
async def test_large_requests_take_turns_and_hold_up_no_smaller_one(world, monkeypatch):
    monkeypatch.setattr(calls, "_BYTES_IN_FLIGHT", 2048)
    monkeypatch.setattr(calls, "requirement_bytes", lambda requirement: 1000 if len(requirement.requisite) > 1 else 10)
    world.set_class("wide", immediate=True, pool="hanging")
    world.set_class("narrow", immediate=True, allowed=[{world.driver.zone_key: ["a"]}])
    world.deploy(Mode.SINGLE, "--timeout=1m", "--topology-translation=off")
    requests, _ = script(world.backends[0])
    world.break_pool("hanging", "hang")
    for _ in range(5):
        world.create_claim("wide")
    await asyncio.sleep(10)
    assert len(requests) == 2
    await world.expect_served(world.create_claim("narrow"), 10)


@simulated
async def test_a_claim_whose_calls_are_refused_again_and_again_has_one_provisioning_event(world):
    world.deploy(Mode.SINGLE)
    requests, _ = script(world.backends[0], (False, "PERMISSION_DENIED"))
    claim = world.create_claim()
    await asyncio.sleep(60)
    told = [body for body in world.events if "Asking" in body]
    assert len(requests) > 3 and len(told) == len(messages(world, "Provisioning", claim)) == 1


@simulated
async def test_a_mount_option_that_the_driver_quotes_reaches_no_event_or_log(world, caplog):
    def quote_the_options(method, request):
        reply = asyncio.get_running_loop().create_future()
        options = ",".join(request.volume_capabilities[0].mount.mount_flags).split(",")
        reply.set_result(CallFailed(method, "INVALID_ARGUMENT", f"cannot use {' or '.join(options)}"))
        return reply

    world.set_class("share", mount_options=["hard", "soft,password=hunter2"])
    world.deploy(Mode.SINGLE)
    world.backends[0].receive = quote_the_options
    claim = world.create_claim("share")
    await asyncio.sleep(10)
    assert "cannot use hard or soft or [secret]" in messages(world, "ProvisioningFailed", claim)[0]
    assert "cannot use" in caplog.text and "hunter2" not in caplog.text
