"""`explain`: why a claim, a PV or a pod is stuck."""
