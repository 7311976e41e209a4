import pytest

from provisioner.sidecar.journal.format import Record
from provisioner.sidecar.journal.trust import LeaseHistory, is_trusted
from tests.harness.journal import volume_request

HOUR = 3600
CREATED = 1_000_000
UNBROKEN = LeaseHistory(first_term=3, term=6, lease_created=0)


@pytest.mark.parametrize(
    ("term", "age", "leadership", "trusted"),
    [
        pytest.param(None, 60, None, True, id="young"),
        pytest.param(None, 2 * HOUR, None, False, id="old, with no Lease to vouch for it"),
        pytest.param(4, 900 * HOUR, UNBROKEN, True, id="old, and only we have led"),
        pytest.param(2, 60, UNBROKEN, False, id="young, but another has led"),
        pytest.param(7, 60, UNBROKEN, False, id="of a term that this Lease has not reached"),
        pytest.param(None, 2 * HOUR, LeaseHistory(0, 0, 0), False, id="old, and written without an election"),
        pytest.param(0, 9 * HOUR, LeaseHistory(0, 1, CREATED + 8 * HOUR), False, id="older than the Lease"),
    ],
)
def test_age_counts_only_where_the_lease_shows_nothing(term, age, leadership, trusted):
    record = Record(volume_request(), None, CREATED, term)
    assert is_trusted(record, age, leadership, HOUR, acted_blind=False) is trusted
    assert not is_trusted(record, age, leadership, HOUR, acted_blind=True)
    assert is_trusted(record._replace(claim_gone=True), age, leadership, HOUR, acted_blind=True)
