"""Classes and volumes of Kubernetes' former in-tree plugins.

table.py says what becomes of each plugin's class parameters. sources.py gives its PVs' source and the id that
DeleteVolume gets, and zones.py their node affinity and labels.
"""

from provisioner.topology.intree.plugin import Plugin
from provisioner.topology.intree.table import PLUGINS, plugin_for

__all__ = ["PLUGINS", "Plugin", "plugin_for"]
