"""What other pods mean for a pod's placement."""
