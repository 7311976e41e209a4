"""What is known of well-known drivers without a flag."""

from provisioner.kube.api.types import Expression
from provisioner.topology.segments import REGION, ZONE

EBS = "ebs.csi.aws.com"

# For each driver, its topology key and the label that may stand for it.
# Cinder, vSphere, Ceph and node-name keys have no preset: their zones need not be the cloud's.
PRESETS = {
    EBS: {"topology.ebs.csi.aws.com/zone": ZONE},
    "pd.csi.storage.gke.io": {"topology.gke.io/zone": ZONE},
    "disk.csi.azure.com": {"topology.disk.csi.azure.com/zone": ZONE},
    "diskplugin.csi.alibabacloud.com": {"topology.diskplugin.csi.alibabacloud.com/zone": ZONE},
    "csi.scaleway.com": {"topology.csi.scaleway.com/zone": ZONE},
    "linodebs.csi.linode.com": {"topology.linode.com/region": REGION},
    "dobs.csi.digitalocean.com": {"region": REGION},
    "csi.hetzner.cloud": {"csi.hetzner.cloud/location": REGION},
}

# The EBS driver's DaemonSet keeps its node plugin off these nodes. It stands in for the driver's key, which AWS is
# giving up.
EBS_EXCLUSION = Expression("eks.amazonaws.com/compute-type", ("fargate", "auto", "hybrid"), "NotIn")

# The EBS driver reads these keys in a request, whether or not a node has registered them. It looks for each of them in
# all segments, and not only in the first.
EBS_ZONE_ID = "topology.k8s.aws/zone-id"
EBS_OUTPOST_KEYS = frozenset(
    f"topology.ebs.csi.aws.com/{name}" for name in ("partition", "region", "account-id", "outpost-id")
)


def preset_guard(driver: str, key: str) -> Expression:
    """What keeps a PV off the nodes without the driver, once a preset has replaced this key by its label."""
    return EBS_EXCLUSION if driver == EBS else Expression(key, (), "Exists")
