"""Admission policies on Leases that the Go sidecar gets along with. None may stop us, or make `durable` untrue."""

import asyncio

import pytest
from prometheus_client import REGISTRY

from provisioner.devcluster.objects import CSI, DRIVER
from provisioner.kube.api.names import lease_name
from tests.simulation.history import play
from tests.simulation.store import Refused
from tests.simulation.world import Mode


def strips_annotations(lease):
    lease["metadata"].pop("annotations", None)


def strips_labels(lease):
    lease["metadata"].pop("labels", None)


def refuses_annotations(lease):
    if lease["metadata"].get("annotations"):
        raise Refused(422, "a Lease may have no annotations")


def demands_a_holder(lease):
    if not lease.get("spec", {}).get("holderIdentity"):
        raise Refused(422, "a Lease must have a holder")


def enforce(world, policy):
    world.store.admission.append(lambda plural, _, new: policy(new) if plural == "leases" else None)


@pytest.mark.parametrize("mode", list(Mode))
@pytest.mark.parametrize("policy", [strips_annotations, strips_labels, refuses_annotations, demands_a_holder])
def test_volumes_come_and_go_and_the_journal_says_that_it_is_not_durable(policy, mode):
    async def plot(world):
        enforce(world, policy)
        world.deploy(mode)
        await asyncio.sleep(10)
        first_processes = dict(world.processes)
        for _ in range(3):
            claims = [world.create_claim(node=node) for node in ("a-1", "b-1")]
            for claim in claims:
                await world.expect_served(claim, 5)
                world.delete_claim(claim)
            await asyncio.sleep(40)
            assert REGISTRY.get_sample_value("csi_provisioner_journal_durable") == 0
        await world.settle()
        assert any("JournalUnavailable" in event for event in world.events)
        assert world.processes == first_processes

    assert play(plot) is None


@pytest.mark.parametrize("policy", [strips_annotations, refuses_annotations])
def test_without_annotations_on_the_lease_one_replica_leads_and_the_other_takes_over(policy):
    async def plot(world):
        world.deploy(Mode.ELECTED)
        await asyncio.sleep(10)
        enforce(world, policy)
        await asyncio.sleep(200)
        holder = world.store.get("leases", lease_name(DRIVER), CSI)["spec"]["holderIdentity"]
        [leader] = [process for process in world.processes.values() if process.name == holder]
        assert leader.name in ("left-0", "right-1")
        leader.kill()
        await world.expect_served(world.create_claim(), 120)

    assert play(plot) is None
