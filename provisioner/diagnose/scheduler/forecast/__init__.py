"""What the sidecar would do for a claim, judged from a cluster's state. It does no I/O."""
