"""The sidecar's flags."""

import re
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

from provisioner.cli.parser import Flag, Parser
from provisioner.cli.sidecar.gates import GATES, gates_from, read_gates
from provisioner.cli.topology_flags import TOPOLOGY_FLAGS, policy_from
from provisioner.cli.values import address, boolean, duration, integer, number, one_of, positive_duration
from provisioner.errors import UsageError
from provisioner.kube.api.names import is_label_key, is_label_value
from provisioner.sidecar.settings import Settings
from provisioner.topology.policy import Policy
from provisioner.volumes.naming import Naming

# What client-go takes a rate or a burst of zero to mean.
_CLIENT_GO_QPS = 5
_CLIENT_GO_BURST = 10


def _labels(text: str) -> dict[str, str]:
    pairs = [re.fullmatch(r"\s*([^:=\s]*)\s*[:=]\s*(\S*)\s*", part) for part in text.split(",") if part]
    labels = {pair[1]: pair[2] for pair in pairs if pair}
    if not all(pairs) or not all(is_label_key(key) and is_label_value(value) for key, value in labels.items()):
        raise ValueError("valid labels as KEY:VALUE, with commas between several")
    return labels


def _prefixes(text: str) -> list[str]:
    prefixes = [part.strip() for part in text.split(",")]
    if not all(prefix and is_label_key(prefix + "x") for prefix in prefixes):
        raise ValueError("the start of a key, such as example.com/, with commas between several")
    return prefixes


def _endpoint(text: str) -> tuple[str, int] | None:
    return address(text) if text else None


FLAGS = (
    Flag("csi-address", str, "/run/csi/socket", "The driver's socket: a path, or unix://PATH."),
    Flag("kubeconfig", str, "", "A kubeconfig file. KUBECONFIG overrides it; with neither, the pod's account is used."),
    Flag("master", str, "", "The API server's URL, in place of the kubeconfig's."),
    Flag("timeout", positive_duration, "10s", "The deadline of each call to the driver."),
    Flag("retry-interval-start", positive_duration, "1s", "The delay after a first failure. It doubles each time."),
    Flag("retry-interval-max", positive_duration, "5m", "The longest delay between tries."),
    Flag("worker-threads", integer(1), "100", "The most CreateVolume calls at once, and the most DeleteVolume calls."),
    Flag("kube-api-qps", number, "50", "API requests a second. Events get the same again. Below 0 means no limit."),
    Flag("kube-api-burst", integer(0), "100", "API requests that may go at once after a quiet time."),
    Flag("volume-name-prefix", str, "pvc", "The start of each volume's name."),
    Flag("volume-name-uuid-length", integer(-1, 32), "-1", "Cut the UID to this many digits. -1 keeps it whole."),
    Flag("volume-name-template", str, "", "Name volumes after claims, as in ${pvc.namespace}-${pvc.name}."),
    Flag("default-fstype", str, "", "The file system for classes that name none."),
    Flag("extra-create-metadata", boolean, "false", "Pass the names of the claim and the PV as parameters."),
    Flag(
        "claim-annotation-prefix",
        _prefixes,
        "",
        "Pass the claim's annotations with this prefix to the driver.",
        repeatable=True,
    ),
    Flag(
        "claim-label-prefix", _prefixes, "", "Pass the claim's labels with this prefix to the driver.", repeatable=True
    ),
    Flag("controller-publish-readonly", boolean, "false", "Mark PVs of ReadOnlyMany claims as read-only."),
    *TOPOLOGY_FLAGS,
    Flag(
        "prevent-volume-mode-conversion",
        boolean,
        "true",
        "Reject a restore that changes volumeMode, unless its VolumeSnapshotContent allows it.",
    ),
    Flag("cloning-protection-threads", integer(1), "1", "How many sources can have their finalizer removed at once."),
    Flag(
        "snapshot-orphan-sweep-interval",
        duration,
        "5m",
        "How often to look for snapshots whose finalizer is no longer needed. 0 means only at start.",
    ),
    Flag("leader-election", boolean, "false", "Work only while holding the driver's Lease."),
    Flag("leader-election-namespace", str, "", "The namespace of that Lease and the journal, if not the pod's."),
    Flag(
        "leader-election-lease-duration",
        positive_duration,
        "15s",
        "How long a standby waits before it takes over from a leader that does not renew.",
    ),
    Flag("leader-election-renew-deadline", positive_duration, "10s", "How long one renewal may take."),
    Flag(
        "leader-election-retry-period", positive_duration, "5s", "The time between tries to renew or acquire the Lease."
    ),
    Flag("leader-election-labels", _labels, "", "Labels for all Leases, as KEY:VALUE,….", repeatable=True),
    Flag(
        "journal",
        one_of("best-effort", "required"),
        "best-effort",
        "If a claim's journal entry cannot be stored: best-effort goes ahead without it, and required waits.",
    ),
    Flag("http-endpoint", _endpoint, "", "Where to serve metrics and health checks, such as :8080."),
    Flag("metrics-address", _endpoint, "", "The old spelling of --http-endpoint."),
    Flag("metrics-path", str, "/metrics", "The path of the metrics."),
    Flag("dry-run", boolean, "false", "Change nothing: log what would be done, and compare another sidecar's new PVs."),
    Flag(
        "dry-run-endpoint",
        _endpoint,
        "",
        "Where a dry run serves metrics and health checks. It never opens --http-endpoint.",
    ),
    Flag("enable-capacity", boolean, "false", "Publish CSIStorageCapacity objects."),
    Flag("capacity-threads", integer(1), "1", "How many capacity objects are refreshed at once."),
    Flag("capacity-poll-interval", positive_duration, "1m", "How often all capacity objects are refreshed."),
    Flag(
        "capacity-ownerref-level",
        integer(-1),
        "1",
        "The owner of capacity objects: 0 is the pod, 1 its owner, and so on. -1 means none.",
    ),
    Flag("capacity-for-immediate-binding", boolean, "false", "Publish capacity for Immediate classes too."),
    Flag("kube-api-capacity-qps", number, "1", "API requests a second for capacity objects."),
    Flag(
        "kube-api-capacity-burst",
        integer(0),
        "5",
        "Requests for capacity objects that may go at once after a quiet time.",
    ),
    Flag("node-deployment", boolean, "false", "Serve only the node NODE_NAME, as one pod of a DaemonSet."),
    Flag("node-deployment-immediate-binding", boolean, "true", "Compete with other nodes for Immediate claims."),
    Flag(
        "node-deployment-base-delay",
        duration,
        "20s",
        "The longest wait before a node first tries to take an Immediate claim.",
    ),
    Flag("node-deployment-max-delay", duration, "60s", "The longest wait before a node tries again to take one."),
    Flag("feature-gates", read_gates, "", f"NAME=BOOL,… for {', '.join(GATES)}.", repeatable=True),
    Flag("v", integer(0), "0", "Log detail: 0 for trouble and changes of state, 2 for each volume, 4 for all."),
    Flag("logging-format", one_of("text", "json"), "text", "text (klog's line format) or json."),
    Flag("version", boolean, "false", "Print the version and exit."),
)
# The Go sidecar's flags that have no effect here. They are accepted so that every existing command line works.
_IDLE_SWITCHES = (
    *("automaxprocs", "enable-pprof", "add_dir_header", "alsologtostderr", "logtostderr", "one_output", "skip_headers"),
    *("skip_log_headers", "legacy_stderr_threshold_behavior", "log-json-split-stream", "log-text-split-stream"),
)
_IDLE_VALUES = (
    *("log_backtrace_at", "log_dir", "log_file", "log_file_max_size", "stderrthreshold", "alsologtostderrthreshold"),
    *("vmodule", "log-flush-frequency", "log-json-info-buffer-size", "log-text-info-buffer-size"),
)
IDLE_FLAGS = (
    *(Flag(name, boolean, "false", "") for name in _IDLE_SWITCHES),
    *(Flag(name, str, "", "") for name in _IDLE_VALUES),
)


class _SidecarParser(Parser):
    def switch_value(self, switch: str, following: str) -> str:
        """Go reads `--switch false` as true, and ignores the rest of the command line. Nobody means that."""
        if following.lower() != "true":
            raise UsageError(f"Unexpected argument {following!r}. Write {switch}={following}.")
        return following


def build_parser() -> Parser:
    parser = _SidecarParser("", add_help=False)
    parser.add_flags((*FLAGS, *IDLE_FLAGS))
    return parser


def parse(argv: Sequence[str]) -> Settings:
    """Raises UsageError. It reads neither the environment nor any file."""
    # Some charts write the log level as -v5, or put a lone -- among the flags.
    words = [re.sub(r"^--?v(?=\d+$)", "--v=", word) for word in argv if word.strip() != "--"]
    return settings_from(vars(build_parser().parse(words)))


def settings_from(values: Mapping[str, Any]) -> Settings:
    """Checks the flags against each other. Most fields of Settings are simply the flag of the same name."""
    if values["http_endpoint"] and values["metrics_address"]:
        raise UsageError("Give only one of --http-endpoint and --metrics-address.")
    derived = {
        "policy": _policy(values),
        "naming": Naming(
            values["volume_name_prefix"], values["volume_name_uuid_length"], values["volume_name_template"]
        ),
        "gates": gates_from(values["feature_gates"]),
        "leader_election_labels": dict(pair for labels in values["leader_election_labels"] for pair in labels.items()),
        "http_endpoint": values["http_endpoint"] or values["metrics_address"],
        "annotation_prefixes": tuple(chain.from_iterable(values["claim_annotation_prefix"])),
        "label_prefixes": tuple(chain.from_iterable(values["claim_label_prefix"])),
        "kube_api_qps": values["kube_api_qps"] or _CLIENT_GO_QPS,
        "kube_api_burst": values["kube_api_burst"] or _CLIENT_GO_BURST,
        "kube_api_capacity_qps": values["kube_api_capacity_qps"] or _CLIENT_GO_QPS,
        "kube_api_capacity_burst": values["kube_api_capacity_burst"] or _CLIENT_GO_BURST,
    }
    merged = {**values, **derived}
    settings = Settings(**{name: merged[name] for name in Settings.__struct_fields__})
    _check(settings)
    return settings


def _policy(values: Mapping[str, Any]) -> Policy:
    policy = policy_from(values)
    if policy.per_node and (policy.key_map or policy.value_map):
        raise UsageError(
            "--topology-key-map and --topology-value-map cannot go with --node-deployment: each node finds its "
            "own volumes by the driver's keys. Remove the maps."
        )
    return policy


def _check(settings: Settings) -> None:
    deadline = settings.leader_election_renew_deadline
    if settings.leader_election and not (
        settings.leader_election_retry_period < deadline < settings.leader_election_lease_duration
    ):
        raise UsageError(
            "--leader-election-retry-period must be shorter than --leader-election-renew-deadline, "
            "and that shorter than --leader-election-lease-duration."
        )
    if settings.dry_run_endpoint and not settings.dry_run:
        raise UsageError("--dry-run-endpoint is given without --dry-run, so this sidecar would do real work. Add it.")
    if not settings.metrics_path.startswith("/"):
        raise UsageError(f"--metrics-path must start with a slash, but is {settings.metrics_path!r}.")
