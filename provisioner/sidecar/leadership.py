"""Which Leases the sidecar must hold, and holding them while it works.

Usually that is one Lease. But version 0.1 and the Go sidecar find its namespace by different rules, and a roll-out may
have either beside us. Where the rules disagree, we hold a Lease in both namespaces, always taking the Go sidecar's
first. A namespace in which we may have no Lease is left out: nobody with our credentials can lead there.
"""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from msgspec import Raw
from tenacity import retry, retry_if_exception_type, wait_fixed

from provisioner.kube.api.resources import EVENTS, LEASES
from provisioner.kube.client import Client
from provisioner.kube.config import Config, own_namespace, pod_namespace
from provisioner.kube.election import Election, ElectionConfig, LeadershipLost, micro_time
from provisioner.kube.errors import ApiError
from provisioner.sidecar.candidate import Candidate
from provisioner.sidecar.settings import Settings
from provisioner.sidecar.tasks import until_first_ends

log = logging.getLogger(__name__)
LeadersWork = Callable[[Election], Coroutine[Any, Any, None]]
_EVENT_SECONDS = 1


def journal_namespace(settings: Settings, cluster: Config) -> str:
    return settings.leader_election_namespace or own_namespace(cluster.namespace or "default")


def lease_namespaces(settings: Settings, cluster: Config) -> list[str]:
    """The Go sidecar's, and then the journal's if that is another."""
    go_namespace = settings.leader_election_namespace or pod_namespace()
    return list(dict.fromkeys([go_namespace, journal_namespace(settings, cluster)]))


class Leadership:
    """`client` is for nothing else, so that no renewal waits behind other requests."""

    def __init__(
        self, client: Client, settings: Settings, lease: str, namespaces: list[str], candidate: Candidate
    ) -> None:
        self.trouble = "The leader's Lease has not been read yet"  # Empty once this replica could take over.
        self._client = client
        self._settings = settings
        self._lease = lease
        self._namespaces = namespaces
        self._candidate = candidate
        self._held: list[Election] = []
        self._working: Election | None = None

    @property
    def leading(self) -> bool:
        return self._working is not None and self._working.leading

    @property
    def healthy(self) -> bool:
        return all(election.healthy for election in self._held)

    def guard(self) -> None:
        if self._working is None:
            raise LeadershipLost
        self._working.guard()

    async def run(self, work: LeadersWork) -> None:
        """Waits to lead, runs `work`, and returns when a Lease is lost and the work has stopped."""
        await self._lead_in(await self._usable_namespaces(), work)
        log.error("Lost the Lease %s/%s: all work has stopped", self._held[-1].config.namespace, self._lease)

    async def step_down(self) -> None:
        """Only after all work has stopped. Raises ApiError."""
        if self._settings.gates["ReleaseLeaderElectionOnExit"]:
            for election in reversed(self._held):
                if election.leading:
                    await election.release()
        if self._working:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._announce(self._working, "stopped leading"), _EVENT_SECONDS)

    async def _lead_in(self, namespaces: list[str], work: LeadersWork) -> None:
        outer = self._held[-1] if self._held else None
        election = Election(self._client, self._config(namespaces[0]), outer)
        await election.acquire()
        self._held.append(election)
        rest = self._lead_in(namespaces[1:], work) if namespaces[1:] else self._work_as_leader(election, work)
        await until_first_ends(election.hold(), rest)

    async def _work_as_leader(self, election: Election, work: LeadersWork) -> None:
        self._working = election
        announcing = asyncio.create_task(self._announce(election, "became leader"))
        try:
            await work(election)
        finally:
            announcing.cancel()

    def _config(self, namespace: str) -> ElectionConfig:
        return ElectionConfig(
            namespace,
            self._lease,
            identity=self._candidate.identity,
            instance=self._candidate.instance,
            duration=self._settings.leader_election_lease_duration,
            renew_deadline=self._settings.leader_election_renew_deadline,
            retry_period=self._settings.leader_election_retry_period,
            labels=self._settings.leader_election_labels,
        )

    async def _usable_namespaces(self) -> list[str]:
        @retry(retry=retry_if_exception_type(ApiError), wait=wait_fixed(self._settings.leader_election_retry_period))
        async def look() -> list[str]:
            try:
                return await self._without_refused_namespaces()
            except ApiError as error:
                log.warning("%s", error)
                self.trouble = str(error)
                raise

        usable = await look()
        self.trouble = ""
        return usable

    async def _without_refused_namespaces(self) -> list[str]:
        """Raises ApiError if there is no answer, or if every namespace is refused."""
        refusals = {namespace: await self._refusal_in(namespace) for namespace in self._namespaces}
        if all(refusals.values()):
            raise next(filter(None, refusals.values()))
        usable = []
        for namespace, refusal in refusals.items():
            # An API server that is starting refuses everything for a moment, so a refusal counts only if it is
            # repeated after the other namespace was allowed.
            if refusal and await self._refusal_in(namespace):
                log.info("Taking no Lease in namespace %s: %s", namespace, refusal)
            else:
                usable.append(namespace)
        return usable

    async def _refusal_in(self, namespace: str) -> ApiError | None:
        try:
            await Election(self._client, self._config(namespace)).rehearse()
        except ApiError as error:
            if error.transient:
                raise
            return error
        return None

    async def _announce(self, election: Election, change: str) -> None:
        """The event that client-go records on a Lease. Nothing depends on it, so it is tried once."""
        config = election.config
        now = micro_time()
        about = {"apiVersion": LEASES.api_version, "kind": LEASES.kind, "uid": election.lease_uid}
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
