"""The sidecar's flags."""

import re
from collections.abc import Sequence
from dataclasses import fields, replace

from provisioner.cli import goflags
from provisioner.cli.gates import GATES, gates_from, read_gates
from provisioner.cli.goflags import Flag, boolean, duration, integer, number, one_of, positive_duration
from provisioner.cli.topology_flags import TOPOLOGY_FLAGS, policy_from
from provisioner.errors import UsageError
from provisioner.kube.api.names import is_label_key, is_label_value
from provisioner.sidecar.settings import Settings
from provisioner.volumes.naming import Naming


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


def address(text: str) -> tuple[str, int] | None:
    """A host, empty for all, and a port."""
    host, colon, port = text.rpartition(":")
    if text and not (colon and re.fullmatch(r"\d{1,5}", port) and int(port) < 65536):
        raise ValueError("HOST:PORT or :PORT")
    return (host.strip("[]"), int(port)) if text else None


FLAGS = (
    Flag("csi-address", str, "/run/csi/socket", "The driver's socket: a path, or unix://PATH."),
    Flag("kubeconfig", str, "", "A kubeconfig file. KUBECONFIG overrides it; with neither, the pod's account is used."),
    Flag("master", str, "", "The API server's URL, in place of the kubeconfig's."),
    Flag("timeout", positive_duration, "10s", "The deadline of each call to the driver."),
    Flag("retry-interval-start", positive_duration, "1s", "The delay after a first failure. It doubles each time."),
    Flag("retry-interval-max", positive_duration, "5m", "The longest delay between tries."),
    Flag("worker-threads", integer(1), "100", "The most CreateVolume calls at once, and the most DeleteVolume calls."),
    Flag("kube-api-qps", number, "50", "API requests a second. Events have as much again. Below 0: no limit."),
    Flag("kube-api-burst", integer(0), "100", "API requests that may go at once after a quiet time."),
    Flag("volume-name-prefix", str, "pvc", "The start of each volume's name."),
    Flag("volume-name-uuid-length", integer(-1, 32), "-1", "Cut the claim's UID to this many digits. -1: whole."),
    Flag("volume-name-template", str, "", "Name volumes after claims, as in ${pvc.namespace}-${pvc.name}."),
    Flag("default-fstype", str, "", "The file system for classes that name none."),
    Flag("extra-create-metadata", boolean, "false", "Pass the names of the claim and the PV as parameters."),
    Flag("claim-annotation-prefix", _prefixes, "", "Pass claims' annotations that start so. Adds up.", adds_up=True),
    Flag("claim-label-prefix", _prefixes, "", "Pass claims' labels that start so. Adds up.", adds_up=True),
    Flag("controller-publish-readonly", boolean, "false", "Mark PVs of ReadOnlyMany claims as read-only."),
    *TOPOLOGY_FLAGS,
    Flag("prevent-volume-mode-conversion", boolean, "true", "A restore needs leave to change the volume mode."),
    Flag("cloning-protection-threads", integer(1), "1", "How many sources are released at once."),
    Flag("snapshot-orphan-sweep-interval", duration, "5m", "How often to look for snapshots to release. 0: at start."),
    Flag("leader-election", boolean, "false", "Work only while holding the driver's Lease."),
    Flag("leader-election-namespace", str, "", "The namespace of that Lease and the journal, if not the pod's."),
    Flag("leader-election-lease-duration", positive_duration, "15s", "How long others wait for a silent leader."),
    Flag("leader-election-renew-deadline", positive_duration, "10s", "How long a leader works without renewing."),
    Flag("leader-election-retry-period", positive_duration, "5s", "The time between renewals, and between bids."),
    Flag("leader-election-labels", _labels, "", "Labels for the Lease, as KEY:VALUE,…. Adds up.", adds_up=True),
    Flag("http-endpoint", address, "", "Where to serve metrics and health checks, such as :8080."),
    Flag("metrics-address", address, "", "The old spelling of --http-endpoint."),
    Flag("metrics-path", str, "/metrics", "The path of the metrics."),
    Flag("enable-capacity", boolean, "false", "Publish CSIStorageCapacity objects."),
    Flag("capacity-threads", integer(1), "1", "How many capacity objects are refreshed at once."),
    Flag("capacity-poll-interval", positive_duration, "1m", "How often all capacity objects are refreshed."),
    Flag("capacity-ownerref-level", integer(-1), "1", "Their owner, in steps above the pod. -1: none."),
    Flag("capacity-for-immediate-binding", boolean, "false", "Publish capacity for Immediate classes too."),
    Flag("kube-api-capacity-qps", number, "1", "API requests a second for capacity objects."),
    Flag("kube-api-capacity-burst", integer(0), "5", "Their burst."),
    Flag("node-deployment", boolean, "false", "Serve only the node NODE_NAME, as one pod of a DaemonSet."),
    Flag("node-deployment-immediate-binding", boolean, "true", "Compete with other nodes for Immediate claims."),
    Flag("node-deployment-base-delay", duration, "20s", "The longest wait before a first bid for such a claim."),
    Flag("node-deployment-max-delay", duration, "60s", "The longest wait before a later bid."),
    Flag("feature-gates", read_gates, "", f"NAME=BOOL,… for {', '.join(GATES)}.", adds_up=True),
    Flag("v", integer(0), "0", "Log detail: 0 for trouble and changes of state, 2 for each volume, 4 for all."),
    Flag("logging-format", one_of("text", "json"), "text", "text or json."),
    Flag("version", boolean, "false", "Print the version and exit."),
)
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


def parse(argv: Sequence[str]) -> Settings:
    """Raises UsageError. It reads neither the environment nor any file."""
    values = goflags.parse((*FLAGS, *IDLE_FLAGS), argv)
    if values["http_endpoint"] and values["metrics_address"]:
        raise UsageError("Give only one of --http-endpoint and --metrics-address.")
    policy = policy_from(values)
    if values["node_deployment"]:
        if policy.key_map or policy.value_map:
            raise UsageError(
                "--topology-key-map and --topology-value-map cannot go with --node-deployment: each node finds its "
                "own volumes by the driver's keys. Remove the maps."
            )
        policy = replace(policy, translate=False)
    values |= {
        "policy": policy,
        "naming": Naming(
            values["volume_name_prefix"], values["volume_name_uuid_length"], values["volume_name_template"]
        ),
        "gates": gates_from(values["feature_gates"]),
        "leader_election_labels": dict(pair for some in values["leader_election_labels"] for pair in some.items()),
        "http_endpoint": values["http_endpoint"] or values["metrics_address"],
        "annotation_prefixes": tuple(one for some in values["claim_annotation_prefix"] for one in some),
        "label_prefixes": tuple(one for some in values["claim_label_prefix"] for one in some),
    }
    # To client-go, zero means its own default.
    for name, fallback in (("qps", 5), ("burst", 10), ("capacity_qps", 5), ("capacity_burst", 10)):
        values[f"kube_api_{name}"] = values[f"kube_api_{name}"] or fallback
    settings = Settings(**{field.name: values[field.name] for field in fields(Settings)})
    _check(settings)
    return settings


def _check(settings: Settings) -> None:
    deadline = settings.leader_election_renew_deadline
    if settings.leader_election and not (
        settings.leader_election_retry_period < deadline < settings.leader_election_lease_duration
    ):
        raise UsageError(
            "--leader-election-retry-period must be shorter than --leader-election-renew-deadline, "
            "and that shorter than --leader-election-lease-duration."
        )
    if not settings.metrics_path.startswith("/"):
        raise UsageError(f"--metrics-path must start with a slash, but is {settings.metrics_path!r}.")
