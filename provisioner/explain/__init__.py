"""Pure analysis of a cluster snapshot."""
