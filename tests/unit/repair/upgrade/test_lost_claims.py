import asyncio

from provisioner.devcluster.objects import APPS
from provisioner.repair.selection import ClaimSelection
from provisioner.repair.upgrade.command import Selection, UpgradeVolumes
from provisioner.repair.upgrade.results import Status
from provisioner.topology.policy import Policy
from tests.simulation.rest import client_of
from tests.unit.repair.scenes import bound
from tests.unit.repair.swap.world import CLAIMS, PVS, World


def test_a_selected_claim_whose_pv_is_missing_is_reported_with_the_way_to_its_backup():
    world = World(more=bound("missing", "a") + bound("back", "a") + bound("unselected", "a"))
    for name in ("missing", "back", "unselected"):
        world.store.set_phase(CLAIMS, name, "Lost", APPS)
    for name in ("pv-missing", "pv-unselected"):
        world.store.delete(PVS, name)
    selection = Selection(claims=ClaimSelection(APPS, ("missing", "back")))
    command = UpgradeVolumes(client_of(world), Policy(), selection, progress=None)
    asyncio.run(command.plan_conversions(wait=False))
    [group] = command.report(Status.TO_CONVERT).groups
    assert (group.status, [(each.name, each.claim) for each in group.volumes]) == (
        Status.SKIPPED,
        [("pv-missing", "missing")],
    )
    assert "--backup-dir" in group.remedy
