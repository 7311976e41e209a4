"""The metrics that only a dry run has."""

from prometheus_client import Counter, Gauge

ACTIONS = Counter("csi_provisioner_dry_run_actions_total", "What the sidecar would have done.", ["action"])
VOLUMES = Counter("csi_provisioner_dry_run_volumes_total", "New PVs of the other sidecar, by result.", ["result"])
DIFFERENCES = Counter(
    "csi_provisioner_dry_run_differences_total", "Fields that we would have written otherwise.", ["field", "intended"]
)
MISSING_PERMISSIONS = Gauge(
    "csi_provisioner_dry_run_missing_permissions", "Permissions that the sidecar would lack.", ["severity"]
)
