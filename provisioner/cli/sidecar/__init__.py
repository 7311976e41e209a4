"""The sidecar's flags, and its start as a process."""
