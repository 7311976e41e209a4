"""The nodes, and sets of them."""
