"""Every metric of the sidecar. Names without the csi_provisioner prefix are the Go sidecar's."""

from collections.abc import Callable
from functools import cache

from prometheus_client import Counter, Gauge, Histogram, disable_created_metrics

disable_created_metrics()  # type: ignore[no-untyped-call]

_CALL_BUCKETS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 15, 25, 50, 120, 300, 600)
_GO_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)
_QUEUE_BUCKETS = tuple(10.0**power for power in range(-8, 2))
_CLAIM, _VOLUME = "controller_persistentvolumeclaim_provision", "controller_persistentvolume_delete"

PROVISIONED = Counter(f"{_CLAIM}_total", "Volumes provisioned.", ["class", "source"])
PROVISION_FAILED = Counter(f"{_CLAIM}_failed_total", "Failed tries to provision.", ["class", "source"])
PROVISION_SECONDS = Histogram(
    f"{_CLAIM}_duration_seconds", "Length of tries that provisioned.", ["class", "source"], buckets=_GO_BUCKETS
)
DELETED = Counter(f"{_VOLUME}_total", "Volumes deleted.", ["class"])
DELETE_FAILED = Counter(f"{_VOLUME}_failed_total", "Failed tries to delete.", ["class"])
DELETE_SECONDS = Histogram(
    f"{_VOLUME}_duration_seconds", "Length of tries that deleted.", ["class"], buckets=_GO_BUCKETS
)
DRIVER_CONNECTED = Gauge("csi_provisioner_driver_connected", "1 while the driver is connected and answers.")
LEADER = Gauge("leader_election_master_status", "1 on the leader, 0 on a replica that waits.", ["name"])

EVENTS_DROPPED = Counter("csi_provisioner_events_dropped_total", "Events that could not be sent.")
WITH_VENDOR_KEYS = Gauge("csi_provisioner_volumes_with_vendor_keys", "PVs that name a key which has a standard label.")
UNTRANSLATED = Counter(
    "csi_provisioner_volumes_untranslated_total", "PVs that kept the driver's topology keys for lack of proof."
)
JOURNAL_ENTRIES = Gauge("csi_provisioner_journal_entries", "Entries in the journal.", ["state"])
JOURNAL_OLDEST = Gauge("csi_provisioner_journal_oldest_entry_age_seconds", "Age of the journal's oldest entry.")
JOURNAL_DURABLE = Gauge("csi_provisioner_journal_durable", "1 while every entry is stored and the next can be.")
JOURNAL_UNPROTECTED = Gauge("csi_provisioner_journal_unprotected_entries", "Entries that a restart would lose.")
UNPROTECTED_CALLS = Counter(
    "csi_provisioner_journal_unprotected_calls_total", "CreateVolume calls that were sent without a stored entry."
)
JOURNAL_WRITES = Counter("csi_provisioner_journal_writes_total", "API writes of the journal.")
RECOVERIES = Counter("csi_provisioner_journal_recoveries_total", "Entries of an earlier run settled.", ["outcome"])
ABANDONED = Counter("csi_provisioner_journal_abandoned_total", "Entries that ended with their outcome unknown.")


@cache
def _call_seconds(*labels: str) -> Histogram:
    """A metric can be registered only once, and the simulation runs many sidecars in one process."""
    return Histogram("csi_sidecar_operations_seconds", "Length of calls.", labels, buckets=_CALL_BUCKETS)


class CallMetrics:
    """Calls to the driver. The Go sidecar adds the label `migrated` for drivers that replace an in-tree plugin."""

    def __init__(self, driver: str, migrates: bool) -> None:
        labels = ["driver_name", "method_name", "grpc_status_code", *["migrated"] * migrates]
        self._driver, self._count = driver, len(labels)
        self._seconds = _call_seconds(*labels)

    def observe(self, method: str, code: str, seconds: float, migrated: bool) -> None:
        values = self._driver, method, code, "true" if migrated else "false"
        self._seconds.labels(*values[: self._count]).observe(seconds)


_ADDS = Counter("workqueue_adds_total", "Keys added.", ["name"])
_RETRIES = Counter("workqueue_retries_total", "Retries scheduled.", ["name"])
_DEPTH = Gauge("workqueue_depth", "Keys that wait for a worker.", ["name"])
_WAITED = Histogram("workqueue_queue_duration_seconds", "Waits for a worker.", ["name"], buckets=_QUEUE_BUCKETS)
_WORKED = Histogram("workqueue_work_duration_seconds", "Length of reconciles.", ["name"], buckets=_QUEUE_BUCKETS)
_UNFINISHED = Gauge("workqueue_unfinished_work_seconds", "Summed age of running reconciles.", ["name"])
_LONGEST = Gauge("workqueue_longest_running_processor_seconds", "Age of the oldest running reconcile.", ["name"])


class QueueMetrics:
    def __init__(self, name: str, depth: Callable[[], float], ages: Callable[[], list[float]]) -> None:
        self.adds, self.retries = _ADDS.labels(name), _RETRIES.labels(name)
        self.waited, self.worked = _WAITED.labels(name), _WORKED.labels(name)
        _DEPTH.labels(name).set_function(depth)
        _UNFINISHED.labels(name).set_function(lambda: sum(ages()))
        _LONGEST.labels(name).set_function(lambda: max(ages(), default=0))
