"""A Kubernetes external provisioner for CSI drivers."""

__version__ = "0.2.0"
