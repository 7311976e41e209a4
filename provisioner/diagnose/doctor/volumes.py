"""PVs that no node can use."""

from provisioner.diagnose import remedies
from provisioner.diagnose.doctor.reports import Finding, about_volume
from provisioner.diagnose.scheduler.cluster import Cluster
from provisioner.diagnose.scheduler.volumes import reach
from provisioner.diagnose.wording import listed
from provisioner.kube.api.types import Volume


def why_unusable(cluster: Cluster, volume: Volume, driver: str) -> Finding | None:
    """`driver` is the PV's, or "" if no CSI driver serves it."""
    if plugin := volume.spec.removed_plugin:
        message = f"It needs the in-tree plugin {plugin}, which has been removed from Kubernetes."
        return about_volume("volume-driver", "problem", volume, message, remedies.replace_removed_plugin(volume))
    if not cluster.state.nodes:
        return None
    knows_driver = bool(driver) and cluster.state.knows("CSINode")
    # An in-tree PV is matched by its driver's key, which no node has until the driver runs there.
    has_its_place = cluster.by_stored_affinity(volume) & cluster.by_labels(volume)
    if knows_driver and has_its_place and not cluster.with_driver(driver):
        migrated = "" if volume.spec.csi else "Kubernetes hands this in-tree volume to a CSI driver. "
        message = f"{migrated}No node has its driver, {driver}, so no pod can mount it."
        return about_volume("volume-driver", "problem", volume, message, "Install the driver.")
    reaching = cluster.reaching(volume)
    if not reaching:
        return _unreachable(cluster, volume)
    if knows_driver and reaching.isdisjoint(cluster.with_driver(driver)):
        message = f"Only {listed('node', reaching)} can reach it, and the driver {driver} does not run there."
        return about_volume("volume-driver", "problem", volume, message, "Run the driver's node plugin there.")
    return None


def _unreachable(cluster: Cluster, volume: Volume) -> Finding:
    needs, remedy = reach.unreachable(cluster, volume)
    message = f"It {needs}, which matches no node."
    if not reach.is_of_lost_node(cluster, volume):
        return about_volume("volume-unreachable", "problem", volume, message, remedy)
    if claim := volume.spec.claim_ref:
        message += f" It is the volume of claim {claim.namespace}/{claim.name}."
    return about_volume("volume-outlived-node", "problem", volume, message, remedy)
