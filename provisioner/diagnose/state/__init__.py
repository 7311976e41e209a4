"""Reads files, a cluster or a driver into a snapshot. This is the only I/O of the read-only commands."""
