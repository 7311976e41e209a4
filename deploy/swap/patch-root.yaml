# As patch.yaml, for a Deployment that names no user. Its driver's socket belongs to root, as which the Go sidecar ran.
spec:
  template:
    spec:
      containers:
        - name: csi-provisioner
          image: csi-provisioner:0.1.0
          securityContext: {runAsUser: 0}
