"""Kubernetes' API machinery."""
