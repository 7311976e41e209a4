"""The CSI protocol: generated stubs and the connection to a driver."""
