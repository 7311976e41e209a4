"""What the parts of a running sidecar share."""

from collections.abc import Callable, Sequence

from msgspec import Struct

from provisioner.csi.connection import Driver
from provisioner.kube.client import Client
from provisioner.kube.events import Recorder
from provisioner.sidecar.informers import Informers
from provisioner.sidecar.journal.journal import Journal
from provisioner.topology.policy import Policy
from provisioner.topology.segments import Segment
from provisioner.volumes.options import RequestOptions


class RetryPolicy(Struct, frozen=True):
    calls: int = 100
    first_delay: float = 1
    longest_delay: float = 300


class Context(Struct, frozen=True):
    client: Client
    driver: Driver
    events: Recorder
    informers: Informers
    journal: Journal
    options: RequestOptions
    policy: Policy
    retry_policy: RetryPolicy
    identity: str
    space_changed: Callable[[str, Sequence[Segment]], None]  # Given a class's name and where, if that is known.
