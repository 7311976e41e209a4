"""Models of Kubernetes objects, with selectors, names and quantities. It does no I/O."""
