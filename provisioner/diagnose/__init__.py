"""The read-only commands. They change nothing, and only `snapshot` does I/O."""
