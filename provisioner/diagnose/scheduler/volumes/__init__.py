"""What a pod's claims and volumes mean for its placement."""
