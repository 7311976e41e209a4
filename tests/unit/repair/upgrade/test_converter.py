"""Two runs that meet at one PV, against the API server in memory."""

import asyncio

import pytest

from provisioner.errors import Refusal
from provisioner.repair.upgrade import manifests
from provisioner.repair.upgrade.backups import Backups
from provisioner.repair.upgrade.converter import Converter, Patience
from tests.simulation.rest import StoreTransport, client_of
from tests.simulation.store import Store

CHANGE = manifests.VolumeChange({"required": {"nodeSelectorTerms": []}}, {}, {})


def test_a_run_that_was_overtaken_does_not_give_the_other_runs_released_pv_the_policy_delete(tmp_path):
    store = Store(lambda: "2026-01-01T00:00:00Z")
    spec = {"persistentVolumeReclaimPolicy": "Delete", "nodeAffinity": CHANGE.node_affinity}
    store.create("persistentvolumes", manifests.recreated({"metadata": {"name": "data"}, "spec": spec}))
    theirs = store.set_phase("persistentvolumes", "data", "Released")
    converter = Converter(client_of(StoreTransport(store)), Backups(tmp_path, "cluster"), None, Patience())

    with pytest.raises(Refusal, match="Someone else changed"):
        asyncio.run(converter.change_in_place("data", CHANGE))
    assert store.get("persistentvolumes", "data") == theirs
