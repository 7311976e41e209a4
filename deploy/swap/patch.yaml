# A strategic merge patch for a driver's Deployment, StatefulSet or DaemonSet. The arguments, probes and service account stay.
# The container's name must be the one that the workload uses, or the patch adds a second container.
spec:
  template:
    spec:
      containers:
        - name: csi-provisioner
          image: csi-provisioner:0.2.0
