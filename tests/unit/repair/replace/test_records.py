import asyncio
import json
from pathlib import Path

import msgspec
import pytest

from provisioner.repair.replace.records import NAMESPACE, Stage, Unreadable, read_records
from tests.simulation.rest import StoreTransport, client_of
from tests.simulation.store import Store

VERSION_1 = Path(__file__).with_name("version-1.json").read_bytes()


def read(stored):
    store = Store(lambda: "2026-01-01T00:00:00Z")
    secret = {"metadata": {"name": "move-1"}, "type": "csi-provisioner/repair", "data": {"record": stored}}
    store.create("secrets", secret, NAMESPACE)
    return asyncio.run(read_records(client_of(StoreTransport(store))))


def test_a_record_of_version_1_opens_whole():
    [record] = read(VERSION_1)
    assert msgspec.to_builtins(record) == json.loads(VERSION_1)
    assert (record.stage, record.namespace) == (Stage.COMMITTED, "shop")


@pytest.mark.parametrize("stored", [b"", b"[]", VERSION_1.replace(b'"version": 1', b'"version": 2')])
def test_a_record_that_cannot_be_read_is_never_passed_over(stored):
    with pytest.raises(Unreadable, match=f"Secret {NAMESPACE}/move-1"):
        read(stored)
