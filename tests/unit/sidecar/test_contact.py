import pytest

from provisioner.errors import UsageError
from provisioner.kube.api.resources import LEASES
from provisioner.kube.errors import Forbidden, NoAnswer, Unauthorized, Untrusted
from provisioner.sidecar.contact import FirstContact
from tests.unit.kube.virtual_time import now, on_virtual_time


class Failing:
    """Raises each of these errors in turn, and the last for ever."""

    def __init__(self, *kinds):
        self.kinds = list(kinds)

    async def ping(self):
        kind = self.kinds.pop(0) if self.kinds[1:] else self.kinds[0]
        raise kind("get", LEASES, 0, "no connection to api:443: its certificate cannot be verified")


@on_virtual_time
async def test_it_waits_for_a_server_that_is_away_or_untrusted_for_a_moment():
    contact = FirstContact(Failing(Untrusted, *[NoAnswer] * 50, Untrusted, Unauthorized, Forbidden))
    assert contact.trouble
    await contact.make()
    assert not contact.trouble and now() > 60


@on_virtual_time
async def test_a_server_that_stays_untrusted_ends_the_process_with_the_cause():
    with pytest.raises(UsageError, match=r"certificate cannot be verified\. Check"):
        await FirstContact(Failing(Untrusted)).make()
    assert 10 <= now() <= 12
