"""One thin file for each command but the sidecar: parse, call, print."""
