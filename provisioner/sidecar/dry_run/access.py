"""Asks the API server which of the sidecar's permissions we lack. Access reviews store nothing."""

import logging
from collections.abc import Iterator

from tenacity import RetryCallState, retry, retry_if_exception_type, wait_exponential

from provisioner.kube.client import ACCESS_REVIEWS, Client, Json
from provisioner.kube.errors import ApiError
from provisioner.sidecar import permissions
from provisioner.sidecar.dry_run.metrics import MISSING_PERMISSIONS
from provisioner.sidecar.permissions import Feature, Need
from provisioner.sidecar.process import Process
from provisioner.sidecar.settings import Settings
from provisioner.volumes.options import RequestOptions

log = logging.getLogger(__name__)


def needs(settings: Settings, options: RequestOptions, process: Process) -> Iterator[Need]:
    """Secrets are left out: the dry run reads each one that a claim needs."""
    driver_has = {
        Feature.TOPOLOGY: options.topology,
        Feature.ATTACHING: "PUBLISH_UNPUBLISH_VOLUME" in options.capabilities,
        Feature.SNAPSHOTS: "CREATE_DELETE_SNAPSHOT" in options.capabilities,
        Feature.ATTRIBUTE_CLASSES: "MODIFY_VOLUME" in options.capabilities,
    }
    # A leader's journal falls back on the Lease's namespace, so that one is all that it must be allowed.
    lease_namespace = process.lease_namespace if settings.leader_election else process.journal_namespace
    for need in permissions.needs(settings, lease_namespace, process.capacity_namespace, in_deployment=True):
        if need.only_for is None or driver_has[need.only_for]:
            yield need


async def check_permissions(client: Client, wanted: list[Need]) -> None:
    """The gauge gets its values only when every permission has been checked."""
    missing = {"problem": 0, "warning": 0}
    for need in wanted:
        denied = [verb for verb in need.verbs if not await _is_allowed(client, verb, need)]
        if denied:
            missing[need.severity] += len(denied)
            log.warning("The sidecar %s. Grant that in its role.", need.lacking(denied))
    for severity, count in missing.items():
        MISSING_PERMISSIONS.labels(severity).set(count)
    log.info("Checked %d permissions: %d missing", sum(len(need.verbs) for need in wanted), sum(missing.values()))


def _warn(state: RetryCallState) -> None:
    log.warning("The permissions are not checked yet. %s", state.outcome and state.outcome.exception())


@retry(retry=retry_if_exception_type(ApiError), wait=wait_exponential(max=60), before_sleep=_warn)
async def _is_allowed(client: Client, verb: str, need: Need) -> bool:
    group = need.resource.api_version.rpartition("/")[0]
    asked = {"verb": verb, "group": group, "resource": need.resource.plural, "namespace": need.namespace}
    review = await client.create(ACCESS_REVIEWS, Json, {"spec": {"resourceAttributes": asked}})
    return bool(review.get("status", {}).get("allowed"))
