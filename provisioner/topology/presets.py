"""What is known of well-known drivers without a flag. docs/topology.md names the sources."""

from provisioner.kube.api.types import Expression
from provisioner.topology.segments import REGION, ZONE

# For each driver, its topology key and the label that may stand for it.
# Cinder, vSphere, Ceph and node-name keys have no preset: their zones need not be the cloud's.
PRESETS = {
    "ebs.csi.aws.com": {"topology.ebs.csi.aws.com/zone": ZONE},
    "pd.csi.storage.gke.io": {"topology.gke.io/zone": ZONE},
    "disk.csi.azure.com": {"topology.disk.csi.azure.com/zone": ZONE},
    "diskplugin.csi.alibabacloud.com": {"topology.diskplugin.csi.alibabacloud.com/zone": ZONE},
    "csi.scaleway.com": {"topology.csi.scaleway.com/zone": ZONE},
    "linodebs.csi.linode.com": {"topology.linode.com/region": REGION},
    "dobs.csi.digitalocean.com": {"region": REGION},
    "csi.hetzner.cloud": {"csi.hetzner.cloud/location": REGION},
}

# The expressions with which a driver's own DaemonSet keeps its node plugin off some nodes. All are negative, so they
# hold for an autoscaler's template node too.
EXCLUSIONS: dict[str, tuple[Expression, ...]] = {
    "ebs.csi.aws.com": (Expression("eks.amazonaws.com/compute-type", ("fargate", "auto", "hybrid"), "NotIn"),),
    "disk.csi.azure.com": (Expression("type", ("virtual-kubelet",), "NotIn"),),
    "diskplugin.csi.alibabacloud.com": (Expression("type", ("virtual-kubelet",), "NotIn"),),
    "csi.hetzner.cloud": (
        Expression("instance.hetzner.cloud/is-root-server", ("true",), "NotIn"),
        Expression("instance.hetzner.cloud/provided-by", ("robot",), "NotIn"),
    ),
}
