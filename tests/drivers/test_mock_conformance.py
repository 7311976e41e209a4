import pytest

from tests.drivers.conformance import ZONES, Conformance


class TestMock(Conformance):
    zone_key = "topology.mock.csi.example.com/zone"

    @pytest.fixture
    def nodes(self):
        return ["one", "two"]

    @pytest.fixture
    def client(self, mock, nodes):
        return mock(zones=ZONES, nodes=nodes)[1]
