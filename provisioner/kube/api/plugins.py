"""The in-tree volume plugins: those that Kubernetes has removed outright, and those that CSI drivers took over."""

from msgspec import Struct, field

# By the name of the field that holds the volume source.
_REMOVED = {
    "cephfs": "kubernetes.io/cephfs",
    "flocker": "kubernetes.io/flocker",
    "glusterfs": "kubernetes.io/glusterfs",
    "photon_persistent_disk": "kubernetes.io/photon-pd",
    "quobyte": "kubernetes.io/quobyte",
    "rbd": "kubernetes.io/rbd",
    "scale_io": "kubernetes.io/scaleio",
    "storageos": "kubernetes.io/storageos",
}


def is_removed(provisioner: str) -> bool:
    return provisioner in _REMOVED.values()


class _Present(Struct, frozen=True, gc=False):
    """Stands for a source of which we need to know only that it is there."""


class RemovedSources(Struct, rename="camel", frozen=True, gc=False, kw_only=True):
    """The sources of the removed plugins, which both a PV's spec and a pod's volume can still hold."""

    cephfs: _Present | None = None
    flocker: _Present | None = None
    glusterfs: _Present | None = None
    photon_persistent_disk: _Present | None = None
    quobyte: _Present | None = None
    rbd: _Present | None = None
    scale_io: _Present | None = field(default=None, name="scaleIO")
    storageos: _Present | None = None

    @property
    def removed_plugin(self) -> str:
        """The plugin's name, or "" if the volume is of none of them."""
        return next((plugin for source, plugin in _REMOVED.items() if getattr(self, source) is not None), "")


class InTreeSources(RemovedSources, frozen=True, kw_only=True):
    """With those of the plugins whose volumes go to a CSI driver, which are kept whole."""

    aws_elastic_block_store: dict[str, object] | None = None
    azure_disk: dict[str, object] | None = None
    azure_file: dict[str, object] | None = None
    cinder: dict[str, object] | None = None
    gce_persistent_disk: dict[str, object] | None = None
    portworx_volume: dict[str, object] | None = None
    vsphere_volume: dict[str, object] | None = None
