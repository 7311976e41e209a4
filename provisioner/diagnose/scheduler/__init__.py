"""A model of kube-scheduler: which nodes can take a pod, and what excludes the others. It does no I/O."""
