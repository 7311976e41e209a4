"""`doctor`: whether a swap would work, and what is wrong with a cluster's storage."""
