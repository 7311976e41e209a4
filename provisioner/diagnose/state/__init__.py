"""Reads a cluster's state from files, an API server or a driver. This is the only I/O of the read-only commands."""
