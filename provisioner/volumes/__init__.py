"""A claim's life: its request, its volume and that volume's deletion."""
