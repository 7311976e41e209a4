apiVersion: batch/v1
kind: Job
metadata:
  name: csi-provisioner-upgrade-volumes
  namespace: csi-provisioner-upgrade-volumes
spec:
  # The next pod finishes what one that was killed has left.
  backoffLimit: 3
  template:
    spec:
      # Long enough for the claims in hand to be Bound again.
      terminationGracePeriodSeconds: 120
      containers:
        - name: upgrade-volumes
          args: [upgrade-volumes, --vendor-keys]
