"""Says what the sidecar would ask for each claim, and compares the PV that the other sidecar then writes.

The other sidecar may serve a claim before we get to it. So a claim is judged as the watch showed it while it was
pending, whatever has become of it since, and a claim that we never saw pending is judged when its PV appears.
Both steps for one claim run under its UID in one queue, and so in order.
"""

import json
import logging
import time
from collections import OrderedDict
from typing import NamedTuple

import msgspec
from google.protobuf.json_format import MessageToDict

from provisioner.errors import Refusal
from provisioner.kube.api.types import PROVISIONED_BY, Claim, Volume
from provisioner.kube.client import Client
from provisioner.kube.errors import ApiError
from provisioner.kube.workqueue import Requeue, WorkQueue
from provisioner.sidecar.claims.lookups import LiveLookups
from provisioner.sidecar.dry_run.metrics import ACTIONS, DIFFERENCES, VOLUMES
from provisioner.sidecar.informers import Informers
from provisioner.sidecar.secrets import read_secret
from provisioner.sidecar.settings import Settings
from provisioner.volumes.builder import serves
from provisioner.volumes.claims import why_not_now
from provisioner.volumes.comparison import Difference, compare_volume
from provisioner.volumes.options import RequestOptions
from provisioner.volumes.parameters import PROVISIONER
from provisioner.volumes.preparation import PreparedCall, prepare_call
from provisioner.volumes.records import VolumeRecord
from provisioner.volumes.volume_request import VolumeRequest
from provisioner.volumes.wire import request_for_log

log = logging.getLogger(__name__)
_MOST_VERDICTS = 10_000
_SEGMENTS_SHOWN = 10


class _Verdict(NamedTuple):
    request: VolumeRequest | None  # None if we would refuse the claim.
    text: str


class ClaimReporter:
    def __init__(self, client: Client, informers: Informers, options: RequestOptions, settings: Settings) -> None:
        self._client = client
        self._informers = informers
        self._options = options
        self._policy = settings.policy
        self._lookups = LiveLookups(client)
        # All three are by the claim's UID.
        self._unjudged: dict[str, Claim] = {}
        self._verdicts: OrderedDict[str, _Verdict] = OrderedDict()
        self._new_volumes: dict[str, str] = {}
        self.queue = WorkQueue(
            "dry-run",
            self._reconcile,
            settings.worker_threads,
            settings.retry_interval_start,
            settings.retry_interval_max,
        )
        for action in ("create", "refuse"):
            ACTIONS.labels(action)
        for result in ("same", "intended", "different", "not_compared"):
            VOLUMES.labels(result)
        informers.claims.listeners.append(self._claim_changed)
        informers.classes.listeners.append(self._class_changed)
        informers.volumes.listeners.append(self._volume_changed)

    def _claim_changed(self, _: str, old: Claim | None, new: Claim | None) -> None:
        if new and new.metadata.uid in self._informers.pending:
            self._judge_soon(new)

    def _class_changed(self, name: str, *_: object) -> None:
        for claim in self._informers.pending.values():
            if claim.class_name == name:
                self._judge_soon(claim)

    def _judge_soon(self, claim: Claim) -> None:
        # A claim that has its PV needs no call, though it stays pending until Kubernetes binds it.
        if claim.metadata.uid not in self._informers.volumes_by_claim:
            self._unjudged[claim.metadata.uid] = claim
            self.queue.add(claim.metadata.uid)

    def _volume_changed(self, name: str, old: VolumeRecord | None, new: VolumeRecord | None) -> None:
        """PVs that are older than the dry run are left to `csi-provisioner compare`."""
        if new and new.claim_uid and old is None and self._informers.volumes.synced.is_set():
            self._new_volumes[new.claim_uid] = name
            self.queue.add(new.claim_uid)

    async def _reconcile(self, uid: str) -> Requeue | None:
        if claim := self._unjudged.get(uid):
            served_before_the_start = uid in self._informers.volumes_by_claim and uid not in self._new_volumes
            verdict = None if served_before_the_start else await self._judge(claim)
            if verdict and not verdict.request and uid in self._informers.pending and uid not in self._new_volumes:
                return Requeue()  # The cause may pass, as when a snapshot becomes ready.
            if self._unjudged[uid] is claim:
                del self._unjudged[uid]
        if name := self._new_volumes.get(uid):
            VOLUMES.labels(await self._compare(uid, name)).inc()
            del self._new_volumes[uid]
            self._verdicts.pop(uid, None)
        return None

    async def _judge(self, claim: Claim) -> _Verdict | None:
        """Logs the verdict if it is news. None if the sidecar would leave the claim alone."""
        try:
            verdict = await self._verdict_on(claim)
        except (Refusal, ApiError) as failure:
            if isinstance(failure, ApiError) and failure.transient:
                raise
            verdict = _Verdict(None, f"would refuse it. {failure}")
        meta = claim.metadata
        if verdict and verdict != self._verdicts.get(meta.uid):
            level = logging.INFO if verdict.request else logging.WARNING
            log.log(level, "Claim %s/%s: %s", meta.namespace, meta.name, verdict.text)
            ACTIONS.labels("create" if verdict.request else "refuse").inc()
            self._verdicts[meta.uid] = verdict
            if len(self._verdicts) > _MOST_VERDICTS:
                self._verdicts.popitem(last=False)
        return verdict

    async def _verdict_on(self, claim: Claim) -> _Verdict | None:
        informers = self._informers
        storage_class = await informers.class_named(claim.class_name)
        per_node = informers.own_node is not None
        if storage_class is None or why_not_now(claim, storage_class, self._options.driver, per_node=per_node):
            return None
        call = await prepare_call(claim, storage_class, self._options, self._policy, informers.index, self._lookups)
        await read_secret(self._client, call.request.secrets.get(PROVISIONER))
        return _Verdict(call.request, f"would call CreateVolume with {_described(call)}")

    async def _compare(self, uid: str, name: str) -> str:
        """Returns the label of the result."""
        volume = await self._lookups.volume(name)
        try:
            if volume is None:
                raise Refusal("It is gone already.", "")
            differences = await self._differences(uid, volume)
        except Refusal as refusal:
            log.info("PV %s: not compared. %s", name, refusal.cause)
            return "not_compared"
        for difference in differences:
            _report(name, difference)
        if not differences:
            log.info("PV %s: we would have written the same", name)
            return "same"
        return "intended" if all(difference.intended for difference in differences) else "different"

    async def _differences(self, uid: str, volume: Volume) -> list[Difference]:
        """Raises Refusal if the PV cannot be compared."""
        reference = volume.spec.claim_ref
        if reference is None or not serves(self._options.driver, volume.metadata.annotations.get(PROVISIONED_BY, "")):
            raise Refusal("No provisioner of this driver made it.", "")
        verdict = self._verdicts.get(uid)
        if verdict is None:
            claim = await self._lookups.claim(reference.namespace, reference.name)
            verdict = await self._judge(claim) if claim and claim.metadata.uid == uid else None
        if verdict is None:
            raise Refusal("Its claim or its class is gone, or a populator had it made.", "")
        if verdict.request is None:
            return [Difference("request", "provisioned", verdict.text)]
        return compare_volume(volume, verdict.request, self._informers.index, self._policy, time.time())


def _report(name: str, difference: Difference) -> None:
    DIFFERENCES.labels(difference.field, str(difference.intended).lower()).inc()
    log.log(
        logging.INFO if difference.intended else logging.WARNING,
        "PV %s: %s is %s, and ours would be %s. %s",
        name,
        difference.field,
        _spelled(difference.theirs),
        _spelled(difference.ours),
        f"This is intended. {difference.intention}" if difference.intended else "This difference is not intended.",
    )


def _spelled(value: object) -> str:
    return "not set" if value is None else msgspec.json.encode(value).decode()


def _described(call: PreparedCall) -> str:
    """The request as JSON, without secrets, and with only the start of a long list of segments."""
    fields = MessageToDict(request_for_log(call.request, call.requirement))
    for segments in fields.get("accessibilityRequirements", {}).values():
        if len(segments) > _SEGMENTS_SHOWN:
            segments[_SEGMENTS_SHOWN:] = [f"and {len(segments) - _SEGMENTS_SHOWN} more"]
    return json.dumps(fields, sort_keys=True, ensure_ascii=False)
