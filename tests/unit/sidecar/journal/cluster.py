"""An API server in memory that a journal can be opened on, and calls to fill the journal with."""

import asyncio
import random
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from provisioner.kube.transport import Reply
from provisioner.sidecar.journal.batching import Arrival
from provisioner.sidecar.journal.entry import Outcome
from provisioner.sidecar.journal.format import Record, page_name, read_entries
from provisioner.sidecar.journal.journal import Journal
from provisioner.sidecar.journal.options import JournalOptions
from provisioner.topology.requirement import Requirement
from tests.harness.journal import volume_request
from tests.simulation.rest import StoreTransport, client_of
from tests.simulation.store import Refused, Store

DRIVER = "ebs.csi.aws.com"
THREE_ZONES = Requirement(tuple((("topology.ebs.csi.aws.com/zone", f"us-east-1{zone}"),) for zone in "abc"))


def wide(seed, count=200):
    chance = random.Random(seed)
    return Requirement(tuple((("host", chance.randbytes(50).hex()),) for _ in range(count)))


class Cluster(StoreTransport):
    def __init__(self):
        super().__init__(Store(lambda: "2026-01-01T00:00:00Z"))
        self.warnings = []
        self.written_bytes = 0
        self.away = False
        self.lists_fail = False
        self.status_of_reads = None  # If they fail.
        self.admission_seconds = 0
        self.loses_replies = False  # To writes, which are carried out all the same.
        self.store.watchers["leases"].append(self._count)

    def _count(self, change):
        annotations = change.new["metadata"].get("annotations", {}) if change.new else {}
        self.written_bytes += sum(len(key) + len(text) for key, text in annotations.items())

    async def exchange(self, request, authorization):
        await asyncio.sleep(0.01 + (0 if request.method == "GET" else self.admission_seconds))
        if self.away:
            raise ConnectionError("the server is away")
        if self.status_of_reads and request.method == "GET" and "leases" in request.target:
            return Reply(self.status_of_reads, b"{}")
        if self.lists_fail and "labelSelector" in request.target:
            return Reply(500, b"{}")
        reply = await super().exchange(request, authorization)
        if self.loses_replies and request.method != "GET":
            raise ConnectionError("the server closed the connection")
        return reply

    def annotate(self, annotations):
        """Somebody else changes the first page. None removes an annotation."""
        self.store.patch("leases", page_name(DRIVER, "", 0), {"metadata": {"annotations": annotations}}, "csi")

    def records(self):
        return [record for _, record in read_entries(self.annotations())]

    def refuse(self, status, when=lambda old, new: True, message="refused by the cluster's policy"):
        def judge(_, old, new):
            if when(old, new):
                raise Refused(status, message)

        self.store.admission.append(judge)

    def pages(self):
        return self.store.all("leases")

    def annotations(self, prefix=""):
        pairs = (pair for page in self.pages() for pair in page["metadata"].get("annotations", {}).items())
        return {key: text for key, text in pairs if key.startswith(prefix)}

    def recoverable(self):
        """The names of the volumes that a restart at this moment would find."""
        records = (record for _, record in read_entries(self.annotations()))
        return {record.request.name for record in records if isinstance(record, Record)}

    @asynccontextmanager
    async def journal(self, election=None, **options):
        """Leaving the block is a crash."""
        events = SimpleNamespace(warning=lambda about, reason, _: self.warnings.append((reason, about.name)))
        journal = Journal(client_of(self), events, JournalOptions("csi", DRIVER, "me", **options), election)
        await journal.open()
        running = asyncio.create_task(journal.run())
        await asyncio.sleep(0.1)
        try:
            yield journal
        finally:
            running.cancel()
            with pytest.raises(asyncio.CancelledError):
                await running


async def add(journal, name="data", requirement=THREE_ZONES, padding=0, arrival=Arrival.FIRST_TRY, **fields):
    request = volume_request(name, parameters={"padding": "x" * padding}, **fields)
    entry = await journal.store_call(request, requirement, "1", arrival)
    journal.call_begins(entry)
    journal.call_failed(entry, Outcome.UNKNOWN)
    return entry


async def add_many(journal, count, **options):
    return await asyncio.gather(*(add(journal, arrival=Arrival.BACKLOG, **options) for _ in range(count)))


def names(entries):
    return {entry.request.name for entry in entries}
