import pytest

from provisioner.sidecar.claims.node_election import ElectionDelays
from provisioner.sidecar.context import RetryPolicy


def test_even_without_a_random_delay_later_rounds_back_off():
    delays = [
        ElectionDelays(0, 0).draw(rounds, RetryPolicy(first_delay=1, longest_delay=5))
        for rounds in (0, 1, 2, 3, 4, 10_000)
    ]
    assert delays == [0, 1, 2, 4, 5, 5]


@pytest.mark.parametrize(
    ("delays", "most"), [(ElectionDelays(20, 60), [20, 40, 60]), (ElectionDelays(20, 1), [20, 20, 20])]
)
def test_the_random_delay_doubles_up_to_its_limit(delays, most, monkeypatch):
    monkeypatch.setattr("random.uniform", max)
    assert [delays.draw(rounds, RetryPolicy(first_delay=0)) for rounds in range(3)] == most
