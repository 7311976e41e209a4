"""What the sidecar's flags ask of it."""

from msgspec import Struct

from provisioner.topology.policy import Policy
from provisioner.volumes.naming import Naming
from provisioner.volumes.options import RequestOptions


class Settings(Struct, frozen=True):
    """Durations are seconds."""

    policy: Policy
    naming: Naming
    gates: dict[str, bool]
    csi_address: str
    kubeconfig: str
    master: str
    timeout: float
    retry_interval_start: float
    retry_interval_max: float
    worker_threads: int
    kube_api_qps: float
    kube_api_burst: int
    default_fstype: str
    extra_create_metadata: bool
    annotation_prefixes: tuple[str, ...]
    label_prefixes: tuple[str, ...]
    controller_publish_readonly: bool
    prevent_volume_mode_conversion: bool
    cloning_protection_threads: int
    snapshot_orphan_sweep_interval: float
    leader_election: bool
    leader_election_namespace: str
    leader_election_lease_duration: float
    leader_election_renew_deadline: float
    leader_election_retry_period: float
    leader_election_labels: dict[str, str]
    journal: str
    http_endpoint: tuple[str, int] | None
    metrics_path: str
    dry_run: bool
    dry_run_endpoint: tuple[str, int] | None
    enable_capacity: bool
    capacity_threads: int
    capacity_poll_interval: float
    capacity_ownerref_level: int
    capacity_for_immediate_binding: bool
    kube_api_capacity_qps: float
    kube_api_capacity_burst: int
    node_deployment: bool
    node_deployment_immediate_binding: bool
    node_deployment_base_delay: float
    node_deployment_max_delay: float
    v: int
    logging_format: str
    version: bool


def request_options(settings: Settings, driver: str, capabilities: frozenset[str]) -> RequestOptions:
    """The one way from flags to requests, for the sidecar and for the commands that predict what it does."""
    return RequestOptions(
        driver=driver,
        capabilities=capabilities,
        topology=settings.gates["Topology"] and "VOLUME_ACCESSIBILITY_CONSTRAINTS" in capabilities,
        naming=settings.naming,
        default_fs_type=settings.default_fstype,
        extra_metadata=settings.extra_create_metadata,
        annotation_prefixes=settings.annotation_prefixes,
        label_prefixes=settings.label_prefixes,
        publish_read_only=settings.controller_publish_readonly,
        attributes_classes=settings.gates["VolumeAttributesClass"],
        cross_namespace=settings.gates["CrossNamespaceVolumeDataSource"],
        prevent_mode_conversion=settings.prevent_volume_mode_conversion,
    )
