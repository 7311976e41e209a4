"""`demo`: the sidecar at work on a control plane that runs on this machine."""
