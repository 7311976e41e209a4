import json
import random
from pathlib import Path

import pytest
from msgspec.structs import fields, replace

from provisioner.kube.api.names import is_dns_subdomain, is_label_key, is_label_value
from provisioner.kube.api.types import Reference
from provisioner.sidecar.journal.format import (
    CHUNK_BYTES,
    ENTRY,
    Record,
    Unreadable,
    decode,
    encode,
    page_labels,
    page_name,
    read_entries,
)
from provisioner.topology.requirement import Requirement
from provisioner.topology.segments import in_order, segment
from provisioner.volumes.volume_request import SecretRef, Source, VolumeRequest
from tests.harness.journal import volume_request

# Pages like this one are in users' clusters. It is never edited: a new format gets a new sample.
SAMPLE = json.loads(Path(__file__).with_name("version-1.json").read_text())["metadata"]
UID, OTHER_UID = "5b1e0c52-7a0e-4d5c-9d44-0f3a6c1d2e01", "5b1e0c52-7a0e-4d5c-9d44-0f3a6c1d2e02"
FULL = VolumeRequest(
    name=f"pvc-{UID}",
    claim=Reference("v1", "PersistentVolumeClaim", "shop", "data-db-0", UID),
    class_name="fast",
    class_uid="0d7c9f10-3b7e-4a61-8a55-6f2b9e4c7a02",
    provisioner="ebs.csi.aws.com",
    reclaim_policy="Retain",
    size=10 << 30,
    access_modes=("ReadOnlyMany",),
    csi_access_modes=(3,),
    block=True,
    read_only=True,
    fs_type="xfs",
    mount_options=("noatime",),
    parameters={"type": "gp3"},
    attributes_class="gold",
    mutable_parameters={"iops": "4000"},
    source=Source("VolumeSnapshot", "shop", "nightly"),
    source_handle="snap-0a1b",
    secrets={"provisioner": SecretRef("csi", "credentials")},
    node="b-1",
    topology=True,
)
IN_SAMPLE = [
    Record(FULL, Requirement(((("zone", "a"),), (("zone", "b"),)), 1), 1767225600.25, 7),
    Record(
        volume_request("logs", OTHER_UID),
        Requirement(tuple((("host", f"n{n:02}"),) for n in range(20)), 13),
        1767225601.0,
    ),
]


def text_of(chance):
    return "".join(chance.choices('az09-./ "\\\n\0é漢🙂', k=chance.randrange(12)))


def record_of(chance):
    keys = [text_of(chance) for _ in range(chance.randint(1, 3))]
    count = chance.choice([0, 1, 4, 5, 12, 13, 200])
    places = in_order(segment({key: text_of(chance) for key in keys}) for _ in range(count))
    request = volume_request(
        size=chance.randrange(1 << 63),
        block=chance.random() < 0.5,
        parameters={text_of(chance): text_of(chance) for _ in range(chance.randrange(4))},
    )
    requirement = Requirement(places, chance.randrange(len(places))) if places else None
    switches = (chance.random() < 0.5 for _ in range(3))
    return Record(
        request, requirement, chance.uniform(0, 4e9), chance.choice([None, 0, 12]), *switches, text_of(chance)
    )


def test_the_stored_sample_of_version_1_reads_as_it_did():
    assert [record for _, record in read_entries(SAMPLE["annotations"])] == IN_SAMPLE
    assert (SAMPLE["name"], SAMPLE["labels"]) == (page_name("ebs.csi.aws.com", "", 0), page_labels("ebs.csi.aws.com"))


def test_an_entry_is_written_as_in_the_sample_which_has_every_field_but_for_the_mount_options():
    stored = next(text for key, text in SAMPLE["annotations"].items() if key.startswith(ENTRY + UID))
    assert encode(IN_SAMPLE[0]) == (stored.replace('"mountOptions":["noatime"],', ""), {})
    assert json.loads(stored)["order"].keys() == {field.encode_name for field in fields(VolumeRequest)}


@pytest.mark.parametrize("seed", range(3))
def test_any_record_reads_back_as_it_was_written(seed):
    chance = random.Random(seed)
    for record in (record_of(chance) for _ in range(100)):
        text, chunks = encode(record)
        assert decode(text, chunks.__getitem__) == (record, tuple(chunks))
        assert all(map(is_label_key, chunks))


def test_entries_with_thousands_of_segments_are_small_and_share_their_chunks():
    chance = random.Random(1)
    places = in_order(segment({"host": chance.randbytes(16).hex()}) for _ in range(10_000))
    records = [Record(volume_request(), Requirement(places, start), 1.0) for start in (0, 9_999)]
    (first, chunks), (second, same) = map(encode, records)
    assert chunks == same
    assert len(chunks) > 1
    assert max(map(len, chunks.values())) <= CHUNK_BYTES
    assert len(first) < 1000
    assert decode(second, chunks.__getitem__)[0] == records[1]


@pytest.mark.parametrize("seed", range(3))
def test_damage_to_an_entry_or_its_chunks_raises_nothing_but_unreadable(seed):
    chance, unreadable = random.Random(seed), 0
    for _ in range(300):
        text, chunks = encode(record_of(chance))
        notes = {f"{ENTRY}x": text, **chunks}
        key = chance.choice(list(notes))
        at = chance.randrange(len(notes[key]))
        notes[key] = notes[key][:at] + text_of(chance) + notes[key][at + chance.choice([0, 1, 9, 9999]) :]
        [(_, record)] = read_entries(notes)
        unreadable += isinstance(record, Unreadable)
    assert unreadable > 150


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"version": 2, "order": "of a shape to come"}, "format version 2"),
        ({"table": ["csi-provisioner/table.gone.0"]}, "table.gone.0', is missing"),
        ({"start": 2}, "segment 2 of 2"),
        ({"order": {}}, "damaged"),
    ],
)
def test_an_unreadable_entry_says_why(change, reason):
    with pytest.raises(Unreadable, match=reason):
        decode(json.dumps(json.loads(encode(IN_SAMPLE[0])[0]) | change), {}.__getitem__)


@pytest.mark.parametrize(
    "nonsense",
    [
        {"size": 1 << 63},
        {"size": -1},
        {"csi_access_modes": (1 << 40,)},
        {"name": "../other"},
        {"claim": replace(FULL.claim, name="")},
        {"claim": replace(FULL.claim, namespace="a/b")},
        {"claim": replace(FULL.claim, uid="1,reason=x")},
    ],
)
def test_an_entry_that_no_request_could_hold_is_unreadable(nonsense):
    with pytest.raises(Unreadable, match="damaged"):
        decode(encode(Record(replace(FULL, **nonsense), None, 1.0))[0], {}.__getitem__)


def test_every_driver_and_node_has_valid_pages_of_its_own():
    drivers, nodes = ["a.b", "a-b", "A.b", "a_b", "d" * 63], ["", "n.1", "n-1", "n" * 253, "n" * 252 + "m"]
    owners = [(driver, node) for driver in drivers for node in nodes]
    names, labels = [page_name(*owner, 39) for owner in owners], [page_labels(*owner) for owner in owners]
    assert all(map(is_dns_subdomain, names))
    assert all(is_label_value(value) for each in labels for value in each.values())
    assert len(set(names)) == len(owners)
    assert all(sum(mine.items() <= other.items() for other in labels) == 1 for mine in labels)
