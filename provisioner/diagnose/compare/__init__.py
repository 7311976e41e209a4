"""`compare`: how this sidecar's PVs would differ from those that exist, and what it would do at its start."""
