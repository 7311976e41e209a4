# A strategic merge patch for a driver's controller Deployment. The arguments, probes and service account stay.
# The container's name must be the one that the Deployment uses, or the patch adds a second container.
# If neither the pod nor that container sets runAsUser, use patch-root.yaml.
spec:
  template:
    spec:
      containers:
        - name: csi-provisioner
          image: csi-provisioner:0.1.0
