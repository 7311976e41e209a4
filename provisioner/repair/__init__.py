"""The commands that change existing PVs. None of them calls a driver."""
