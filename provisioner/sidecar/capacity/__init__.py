"""CSIStorageCapacity objects."""
