"""`rebind`: gives a claim the disk of a PV that no claim has."""
