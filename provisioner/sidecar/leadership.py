"""Holding the leader's Lease, which is the Go sidecar's, for as long as this replica has a driver to work with."""

import asyncio
import logging
from contextlib import suppress

from msgspec import Raw
from msgspec.structs import replace
from tenacity import retry, retry_if_exception_type, wait_fixed

from provisioner import metrics
from provisioner.csi.connection import Driver
from provisioner.kube.api.names import lease_name
from provisioner.kube.api.resources import EVENTS, LEASES
from provisioner.kube.client import Client
from provisioner.kube.clock import Clock
from provisioner.kube.election import Election, ElectionConfig, micro_time
from provisioner.kube.errors import ApiError
from provisioner.sidecar.candidate import Candidate
from provisioner.sidecar.settings import Settings
from provisioner.sidecar.tasks import until_first_ends

log = logging.getLogger(__name__)
_RELEASE_SECONDS = 2
_EVENT_SECONDS = 1


class Leadership:
    """`client` is for nothing else, so that no renewal waits behind other requests."""

    def __init__(
        self, client: Client, settings: Settings, namespace: str, candidate: Candidate, driver: Driver, clock: Clock
    ) -> None:
        self._config = ElectionConfig(
            namespace,
            lease_name(driver.identity.name),
            identity=candidate.identity,
            instance=candidate.instance,
            duration=settings.leader_election_lease_duration,
            renew_deadline=settings.leader_election_renew_deadline,
            retry_period=settings.leader_election_retry_period,
            labels=settings.leader_election_labels,
        )
        self.election = Election(client, self._config, clock)
        self.trouble = "The leader's Lease has not been read yet"  # Empty once this replica could take over.
        self._client = client
        self._driver = driver
        self._clock = clock
        self._releases = settings.gates["ReleaseLeaderElectionOnExit"]
        metrics.LEADER.labels(self._config.name).set_function(lambda: self.election.leading)

    async def check_access(self, journal_namespace: str) -> str:
        """Waits until the API server shows that we may have the Lease, and returns where the journal's pages are.

        They are beside the Lease if their own namespace refuses Leases. That is asked second, because an API server
        that is starting refuses everything for a moment.
        """

        @retry(retry=retry_if_exception_type(ApiError), wait=wait_fixed(self._config.retry_period))
        async def check() -> str:
            try:
                await self.election.try_as_dry_run()
                return await self._usable_for_the_journal(journal_namespace)
            except ApiError as error:
                self.trouble = str(error)
                if not error.transient and journal_namespace != self._config.namespace:
                    self.trouble = (
                        f"Cannot {error.request}: {error.detail}. "
                        f"Give --leader-election-namespace={journal_namespace}, which is where the journal is."
                    )
                log.warning("%s", self.trouble)
                raise

        namespace = await check()
        self.trouble = ""
        return namespace

    async def acquire(self) -> Election:
        await self.election.acquire(eligible=lambda: self._driver.present)
        return self.election

    async def hold(self) -> None:
        """Returns when the Lease is lost, or should go to another replica. All work must then stop."""
        async with asyncio.TaskGroup() as tasks:
            recording = tasks.create_task(self._record_event("became leader"))
            await until_first_ends(self._renew_until_lost(), self._give_way_without_a_driver())
            recording.cancel()

    async def step_down(self) -> None:
        """Call it only after all work has stopped."""
        if self._releases and self.election.leading:
            try:
                await asyncio.wait_for(self.election.release(), _RELEASE_SECONDS)
            except (ApiError, TimeoutError) as error:
                log.warning("The Lease is left to expire: %s", str(error) or "no answer in time")
        with suppress(TimeoutError):
            await asyncio.wait_for(self._record_event("stopped leading"), _EVENT_SECONDS)

    async def _renew_until_lost(self) -> None:
        await self.election.hold()
        log.error("Lost the Lease %s/%s: all work stops", self._config.namespace, self._config.name)

    async def _give_way_without_a_driver(self) -> None:
        """A Go sidecar exits with its driver, and its Lease then expires. We hand over no later than that."""
        await self._driver.wait_until_away_for(self._config.duration)
        log.error("The driver has been away for %g s: leaving the Lease to another replica", self._config.duration)
        self._releases = True

    async def _usable_for_the_journal(self, namespace: str) -> str:
        if namespace == self._config.namespace:
            return namespace
        try:
            await Election(self._client, replace(self._config, namespace=namespace), self._clock).try_as_dry_run()
        except ApiError as error:
            if error.transient:
                raise
            log.info("The journal is in namespace %s, and not in %s: %s", self._config.namespace, namespace, error)
            return self._config.namespace
        return namespace

    async def _record_event(self, change: str) -> None:
        """The event that client-go records on a Lease. Nothing depends on it, so it is tried once."""
        config = self._config
        now = micro_time(self._clock.unix())
        about = {"apiVersion": LEASES.api_version, "kind": LEASES.kind, "uid": self.election.lease_uid}
        event = {
            "metadata": {"generateName": f"{config.name}."},
            "involvedObject": about | {"namespace": config.namespace, "name": config.name},
            "type": "Normal",
            "reason": "LeaderElection",
            "message": f"{config.identity} {change}",
            "source": {"component": f"{config.name}/{config.identity}"},
            "count": 1,
            "firstTimestamp": now,
            "lastTimestamp": now,
        }
        try:
            await self._client.create(EVENTS, Raw, event, config.namespace)
        except ApiError as error:
            log.debug("%s", error)
