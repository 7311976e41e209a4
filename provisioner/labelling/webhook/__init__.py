"""The admission webhook, which gives hand-made PVs the topology of their disks."""
