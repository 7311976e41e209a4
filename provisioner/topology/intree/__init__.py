"""Classes and volumes of Kubernetes' former in-tree plugins."""

from provisioner.topology.intree.plugin import Plugin
from provisioner.topology.intree.table import PLUGINS, plugin_for

__all__ = ["PLUGINS", "Plugin", "plugin_for"]
