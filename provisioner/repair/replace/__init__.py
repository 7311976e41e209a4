"""Holds a PV, and replaces it under its name. `move`, `rebind` and `upgrade-volumes` all stand on this."""
