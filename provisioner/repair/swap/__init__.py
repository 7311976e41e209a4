"""What `move` and `rebind` share: giving the claims of a pod other disks, with the pod stopped in between."""
