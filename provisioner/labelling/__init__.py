"""Topology for hand-made volumes, old zonal volumes and nodes."""
