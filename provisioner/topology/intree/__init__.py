"""Classes and volumes of Kubernetes' former in-tree plugins."""
