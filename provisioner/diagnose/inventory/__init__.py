"""`volumes`: each PV, and whether anything uses it."""
