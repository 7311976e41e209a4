"""CSI drivers to try and test the sidecar with."""
