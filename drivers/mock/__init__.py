"""A CSI driver whose disks are records."""
