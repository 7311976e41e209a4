"""Takes each claim from the watch to its PV."""
