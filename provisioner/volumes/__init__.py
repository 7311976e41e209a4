"""A claim's life: its request, its volume and that volume's deletion."""

EACH_VOLUME = 15  # The log level of -v=2, between debug and info.
