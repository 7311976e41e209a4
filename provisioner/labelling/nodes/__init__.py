"""`label-nodes`: labels nodes with their physical host and rack."""
