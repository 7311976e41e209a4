"""What the CSI specification promises of the calls that both drivers offer.

A subclass gives the fixtures `client`, for a driver with no volumes, and `nodes`, two node ids in ZONES[0].

csi-sanity, from kubernetes-csi/csi-test, is a second opinion that `make test` does not run. It needs a Node service to
clean up after its Controller tests. So for the EBS driver, give it --csi.controllerendpoint=EBS --csi.endpoint=MOCK,
with an instance in us-east-1a and this mock:

    csi-mock-driver --endpoint=unix:///tmp/node.sock --node-only --name=ebs.csi.aws.com --capabilities= \\
      --node-id=INSTANCE_ID --node-zone=us-east-1a
"""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.drivers.client import GIB, ONE_NODE, fails, from_snapshot, segments

ZONES = ["us-east-1a", "us-east-1b", "us-east-1c"]
UNKNOWN_VOLUMES = ["vol-0123456789abcdef0", "not an id *"]
COMPLETE = {
    "CreateVolume": {"name": "disk", "volume_capabilities": [ONE_NODE]},
    "DeleteVolume": {"volume_id": "v"},
    "ControllerPublishVolume": {"volume_id": "v", "node_id": "n", "volume_capability": ONE_NODE},
    "ControllerUnpublishVolume": {"volume_id": "v"},
    "ValidateVolumeCapabilities": {"volume_id": "v", "volume_capabilities": [ONE_NODE]},
    "ControllerGetVolume": {"volume_id": "v"},
    "CreateSnapshot": {"name": "snap", "source_volume_id": "v"},
    "DeleteSnapshot": {"snapshot_id": "s"},
}


class Conformance:
    zone_key: str

    def zones(self, *names):
        return [{self.zone_key: name} for name in names]

    def test_identity_names_a_ready_controller_with_topology(self, client):
        info = client.GetPluginInfo()
        assert self.zone_key == f"topology.{info.name}/zone"
        assert info.vendor_version
        assert client.Probe().ready.value
        assert [each.service.type for each in client.GetPluginCapabilities().capabilities] == [1, 2]

    def test_each_missing_field_is_invalid_and_named(self, client):
        for method, complete in COMPLETE.items():
            for missing in complete:
                with fails("INVALID_ARGUMENT", missing):
                    getattr(client, method)(**{key: value for key, value in complete.items() if key != missing})

    def test_malformed_creates_are_invalid_and_make_nothing(self, client):
        for fields in (
            {"volume_capabilities": [{"mount": {}}]},
            {"volume_capabilities": [{"access_mode": {"mode": "SINGLE_NODE_WRITER"}}]},
            {"capacity_range": {"required_bytes": -1}},
            {"capacity_range": {"required_bytes": 2 * GIB, "limit_bytes": GIB}},
            {"volume_content_source": {}},
            {"mutable_parameters": {"colour": "red"}},
        ):
            with fails("INVALID_ARGUMENT"):
                client.create(**fields)
        assert client.volume_ids() == []

    def test_a_call_that_is_not_offered_is_unimplemented(self, client):
        with fails("UNIMPLEMENTED"):
            client.ControllerExpandVolume(volume_id="v")

    def test_size_is_optional(self, client):
        assert client.create(capacity_range=None).capacity_bytes == GIB

    def test_a_name_has_one_volume_even_for_calls_at_once(self, client):
        with ThreadPoolExecutor(6) as pool:
            ids = {volume.volume_id for volume in pool.map(client.create, ["disk"] * 6)}
        assert list(ids) == client.volume_ids()
        assert len(ids) == 1

    def test_names_are_compared_as_text(self, client):
        names = ["ab", "a*", "a?", "a[b]", "a\\b", "é" * 64, "x" * 128]
        ids = [client.create(name).volume_id for name in names]
        assert len(set(ids)) == len(names)
        assert [client.create(name).volume_id for name in names] == ids

    def test_a_repeat_that_the_volume_satisfies_succeeds(self, client):
        first = client.create(size=2 * GIB, requisite=self.zones(ZONES[1]))
        assert client.create(size=GIB, requisite=self.zones(*ZONES), preferred=self.zones(ZONES[0])) == first

    def test_a_repeat_that_the_volume_does_not_satisfy_already_exists(self, client):
        volume = client.create(size=2 * GIB, requisite=self.zones(ZONES[0]))
        for fields in (
            {"size": 3 * GIB},
            {"capacity_range": {"limit_bytes": GIB}},
            {"requisite": self.zones(ZONES[1])},
            {"parameters": {"type": "gp2"}},
            {"volume_content_source": from_snapshot(client.snapshot(volume).snapshot_id)},
        ):
            with fails("ALREADY_EXISTS"):
                client.create(**fields)
        assert client.volume_ids() == [volume.volume_id]

    def test_the_first_preferred_zone_that_exists_is_taken(self, client):
        volume = client.create(requisite=self.zones("mars-1a", *ZONES), preferred=self.zones("mars-1a", ZONES[2]))
        assert segments(volume) == self.zones(ZONES[2])

    def test_a_requisite_that_cannot_be_met_is_resource_exhausted(self, client):
        with fails("RESOURCE_EXHAUSTED"):
            client.create(requisite=self.zones("mars-1a"))

    def test_preferred_alone_is_only_a_wish(self, client):
        assert segments(client.create(preferred=self.zones("mars-1a")))[0][self.zone_key].startswith("us-east-1")

    def test_delete_is_idempotent_and_frees_the_name(self, client):
        first = client.create()
        for volume_id in (first.volume_id, first.volume_id, *UNKNOWN_VOLUMES):
            client.DeleteVolume(volume_id=volume_id)
        assert client.volume_ids() == []
        assert client.create().volume_id != first.volume_id

    @pytest.mark.parametrize("volume_id", UNKNOWN_VOLUMES)
    def test_an_unknown_volume_is_not_found(self, client, volume_id):
        for method in ("ControllerPublishVolume", "ValidateVolumeCapabilities", "ControllerGetVolume"):
            with fails("NOT_FOUND", volume_id):
                getattr(client, method)(**COMPLETE[method] | {"volume_id": volume_id})
        with fails("NOT_FOUND", volume_id):
            client.CreateSnapshot(name="snap", source_volume_id=volume_id)
        client.ControllerUnpublishVolume(volume_id=volume_id, node_id="n")

    def test_supported_capabilities_are_confirmed(self, client):
        reply = client.ValidateVolumeCapabilities(volume_id=client.create().volume_id, volume_capabilities=[ONE_NODE])
        assert [each.access_mode.mode for each in reply.confirmed.volume_capabilities] == [1]

    def test_an_attached_volume_is_listed_and_is_neither_moved_nor_deleted(self, client, nodes):
        volume = client.create(requisite=self.zones(ZONES[0]))
        assert client.attach(volume, nodes[0]) == client.attach(volume, nodes[0])
        client.ControllerUnpublishVolume(volume_id=volume.volume_id, node_id=nodes[1])
        got = client.ControllerGetVolume(volume_id=volume.volume_id)
        assert (got.volume, got.status.published_node_ids) == (volume, [nodes[0]])
        assert [
            entry.status.published_node_ids for entry in client.ListVolumes().entries if entry.volume == volume
        ] == [[nodes[0]]]
        with fails("FAILED_PRECONDITION", nodes[0]):
            client.attach(volume, nodes[1])
        with fails("FAILED_PRECONDITION"):
            client.DeleteVolume(volume_id=volume.volume_id)

    def test_detach_is_idempotent_and_needs_no_node(self, client, nodes):
        volume = client.create(requisite=self.zones(ZONES[0]))
        for node, named in zip(nodes, (nodes[0], ""), strict=True):
            client.attach(volume, node)
            for _ in range(2):
                client.ControllerUnpublishVolume(volume_id=volume.volume_id, node_id=named)
            assert not client.ControllerGetVolume(volume_id=volume.volume_id).status.published_node_ids

    def test_an_unknown_node_is_not_found(self, client):
        volume = client.create()
        for node in ("i-0123456789abcdef0", "nowhere"):
            with fails("NOT_FOUND", node):
                client.attach(volume, node)

    def test_paging_skips_nothing_when_a_listed_volume_is_deleted(self, client):
        ids = sorted(client.create(f"disk-{n}").volume_id for n in range(5))
        first = client.ListVolumes(max_entries=2)
        client.DeleteVolume(volume_id=first.entries[-1].volume.volume_id)
        rest = client.ListVolumes(max_entries=3, starting_token=first.next_token)
        assert [entry.volume.volume_id for entry in (*first.entries, *rest.entries)] == ids
        assert (len(first.entries), rest.next_token) == (2, "")

    def test_bad_paging_is_refused(self, client):
        for method in (client.ListVolumes, client.ListSnapshots):
            with fails("ABORTED"):
                method(starting_token="made-up")
            with fails("INVALID_ARGUMENT"):
                method(max_entries=-1)

    def test_a_snapshot_name_belongs_to_one_source(self, client):
        volume = client.create(size=2 * GIB)
        snapshot = client.snapshot(volume)
        assert (snapshot.source_volume_id, snapshot.size_bytes) == (volume.volume_id, 2 * GIB)
        assert snapshot.ready_to_use and snapshot.creation_time.seconds
        assert client.snapshot(volume) == snapshot
        with fails("ALREADY_EXISTS"):
            client.snapshot(client.create("other"))

    def test_snapshots_are_filtered_paged_and_deleted(self, client):
        def listed(**fields):
            return [entry.snapshot.snapshot_id for entry in client.ListSnapshots(**fields).entries]

        volumes = [client.create(name) for name in "ab"]
        one, two = (client.snapshot(volume, volume.volume_id).snapshot_id for volume in volumes)
        assert listed(snapshot_id=one) == listed(source_volume_id=volumes[0].volume_id) == [one]
        assert listed(snapshot_id=one, source_volume_id=volumes[1].volume_id) == []
        assert listed(snapshot_id="*") == listed(source_volume_id="*") == []
        token = client.ListSnapshots(max_entries=1).next_token
        assert listed(max_entries=1) + listed(starting_token=token) == sorted([one, two])
        for snapshot_id in (one, one, "made-up"):
            client.DeleteSnapshot(snapshot_id=snapshot_id)
        assert listed() == [two]
        assert client.snapshot(volumes[0], volumes[0].volume_id).snapshot_id != one

    def test_a_restore_holds_its_snapshot_and_can_be_repeated_without_it(self, client):
        snapshot = client.snapshot(client.create(size=3 * GIB, requisite=self.zones(ZONES[0])))
        fields = {"volume_content_source": from_snapshot(snapshot.snapshot_id), "requisite": self.zones(ZONES[1])}
        with fails("OUT_OF_RANGE"):
            client.create("copy", capacity_range={"limit_bytes": 2 * GIB}, **fields)
        copy = client.create("copy", **fields)
        assert (copy.capacity_bytes, segments(copy)) == (3 * GIB, self.zones(ZONES[1]))
        assert copy.content_source.snapshot.snapshot_id == snapshot.snapshot_id
        client.DeleteSnapshot(snapshot_id=snapshot.snapshot_id)
        assert client.create("copy", **fields) == copy
        with fails("NOT_FOUND"):
            client.create("late", **fields)
