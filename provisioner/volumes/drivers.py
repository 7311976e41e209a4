"""Which CSI driver has a class or a PV, under its own name or in place of an in-tree plugin."""

from provisioner.kube.api.plugins import InTreeSources
from provisioner.kube.api.pods import PodVolume
from provisioner.kube.api.types import StorageClass, Volume, VolumeSpec
from provisioner.topology import intree

_DRIVER_OF_PLUGIN = {plugin.name: plugin.driver for plugin in intree.PLUGINS}


def driver_of(storage_class: StorageClass) -> str:
    """Empty unless a CSI driver serves the class: their names have no slash."""
    name = _DRIVER_OF_PLUGIN.get(storage_class.provisioner, storage_class.provisioner)
    return "" if "/" in name else name


def driver_behind(volume: Volume) -> str:
    """Empty unless a CSI driver mounts the PV. Who deletes it is another question: see `records.is_ours`."""
    return driver_for(volume.spec)


def driver_for(source: VolumeSpec | PodVolume) -> str:
    if source.csi:
        return source.csi.driver
    plugin = plugin_of(source)
    return plugin.driver if plugin else ""


def plugin_of(sources: InTreeSources) -> intree.Plugin | None:
    """None unless the volume has the source of an in-tree plugin that a CSI driver took over."""
    return next((plugin for plugin in intree.PLUGINS if plugin.source.of(sources) is not None), None)
