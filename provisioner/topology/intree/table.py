"""The seven in-tree plugins that CSI drivers took over."""

from provisioner.topology.intree import sources
from provisioner.topology.intree.plugin import Plugin
from provisioner.topology.intree.zones import AWS_ZONES, GCE_ZONES, Zoning

_FSTYPE = {"fstype": ("csi.storage.k8s.io/fstype",)}
_VSPHERE_LEGACY = (
    "cachereservation",
    "datastore",
    "diskformat",
    "diskstripes",
    "forceprovisioning",
    "hostfailurestotolerate",
    "iopslimit",
    "objectspacereservation",
)
_PORTWORX_CALLS = (
    "provisioner",
    "controller-publish",
    "controller-expand",
    "node-stage",
    "node-publish",
    "node-expand",
)

PLUGINS = (
    Plugin(
        "kubernetes.io/aws-ebs",
        "ebs.csi.aws.com",
        sources.EBS,
        zone_key="topology.ebs.csi.aws.com/zone",
        zoning=Zoning(AWS_ZONES),
        zone_parameters=True,
        renames=_FSTYPE,
        implies={"iopspergb": {"allowautoiopspergbincrease": "true"}},
    ),
    Plugin(
        "kubernetes.io/gce-pd",
        "pd.csi.storage.gke.io",
        sources.GCE,
        zone_key="topology.gke.io/zone",
        zoning=Zoning(GCE_ZONES),
        zone_parameters=True,
        renames=_FSTYPE,
    ),
    Plugin(
        "kubernetes.io/azure-disk",
        "disk.csi.azure.com",
        sources.AZURE_DISK,
        zone_key="topology.disk.csi.azure.com/zone",
        zone_parameters=True,
        # A node outside any zone has its fault domain, a number, as its zone label; the driver says "" for it.
        zone_value=lambda zone: "" if zone.isascii() and zone.isdigit() else zone,
    ),
    Plugin("kubernetes.io/azure-file", "file.csi.azure.com", sources.AZURE_FILE),
    Plugin(
        "kubernetes.io/cinder",
        "cinder.csi.openstack.org",
        sources.CINDER,
        zone_key="topology.cinder.csi.openstack.org/zone",
        zoning=Zoning(),
        renames=_FSTYPE,
    ),
    Plugin(
        "kubernetes.io/vsphere-volume",
        "csi.vsphere.vmware.com",
        sources.VSPHERE,
        zone_key="topology.csi.vmware.com/zone",
        zoning=Zoning(region_key="topology.csi.vmware.com/region", joins_zones=False),
        renames={
            **_FSTYPE,
            "storagepolicyname": ("storagepolicyname",),
            **{name: (f"{name}-migrationparam",) for name in _VSPHERE_LEGACY},
        },
        always={"csimigration": "true"},
        drops_unknown=True,
    ),
    Plugin(
        "kubernetes.io/portworx-volume",
        "pxd.portworx.com",
        sources.PORTWORX,
        renames={
            f"openstorage.io/auth-secret-{part}": tuple(
                f"csi.storage.k8s.io/{call}-secret-{part}" for call in _PORTWORX_CALLS
            )
            for part in ("name", "namespace")
        },
        copies=True,
    ),
)
_BY_DRIVER = {plugin.driver: plugin for plugin in PLUGINS}


def plugin_for(driver: str) -> Plugin | None:
    return _BY_DRIVER.get(driver)
