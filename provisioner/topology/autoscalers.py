"""What a topology key in a PV's node affinity means for scaling a node group from zero.

A node gets a driver's key only once the driver runs on it. An autoscaler that has no node to copy therefore knows the
key only if its own code names it.

The table here and the one in docs/topology.md come from these files. Paths without a project are in
kubernetes/autoscaler, under cluster-autoscaler/cloudprovider.

- EBS: aws/aws_manager.go, and pkg/operator/operator.go in karpenter-provider-aws. By its CHANGELOG.md, the driver has
  reported the standard zone label for new volumes since v1.33.0.
- Azure Disk: azure/azure_template.go, and pkg/utils/zones/normalization.go in karpenter-provider-azure.
- GCE PD: gce/templates.go.
- Alibaba Cloud: alicloud/alicloud_manager.go.
- Hetzner, Scaleway, DigitalOcean and Linode: NAME/NAME_node_group.go.
- Cluster API and Magnum: clusterapi/README.md and magnum/magnum_nodegroup.go.
"""

from typing import NamedTuple

from provisioner.topology.segments import HOSTNAME
from provisioner.topology.zone_labels import PLACE_LABELS

# Kubernetes' own labels. They are no vendor's keys, even where a driver registers them.
WELL_KNOWN = frozenset({*PLACE_LABELS, HOSTNAME, "kubernetes.io/os", "kubernetes.io/arch"})


class Scaling(NamedTuple):
    blocked: bool  # Whether the key is known to block it where the standard label would not.
    effect: str  # A whole sentence.
    certain: bool = True  # False for a key of which nothing is known.


_BY_KEY = {
    "topology.ebs.csi.aws.com/zone": Scaling(
        blocked=False, effect="Karpenter and Cluster Autoscaler on AWS know that key."
    ),
    "topology.disk.csi.azure.com/zone": Scaling(
        blocked=False, effect="Karpenter and Cluster Autoscaler on Azure know that key."
    ),
    "topology.gke.io/zone": Scaling(blocked=False, effect="Cluster Autoscaler on GCE knows that key."),
    "csi.hetzner.cloud/location": Scaling(blocked=False, effect="Cluster Autoscaler on Hetzner Cloud knows that key."),
    "topology.diskplugin.csi.alibabacloud.com/zone": Scaling(
        blocked=True,
        effect="Cluster Autoscaler on Alibaba Cloud cannot scale a group from zero for that key, "
        "unless a tag supplies it. A PV does without the key only if it is written with "
        "--topology-key-map=topology.diskplugin.csi.alibabacloud.com/zone=topology.kubernetes.io/zone.",
    ),
}
_NOT_KNOWN = Scaling(
    blocked=False,
    certain=False,
    effect="An autoscaler scales a group from zero for that key only if its node template has the label.",
)


def scaling_from_zero(key: str) -> Scaling:
    return _BY_KEY.get(key, _NOT_KNOWN)
