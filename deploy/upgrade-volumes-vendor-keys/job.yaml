apiVersion: batch/v1
kind: Job
metadata:
  name: csi-provisioner-upgrade-volumes
spec:
  # The next pod finishes what one that was killed has left.
  backoffLimit: 3
  template:
    spec:
      # Long enough for the claims in hand to be Bound again.
      terminationGracePeriodSeconds: 120
      securityContext:
        fsGroup: 65532
      containers:
        - name: upgrade-volumes
          args: [upgrade-volumes, --vendor-keys, --backup-dir=/backups]
          volumeMounts:
            - {name: backups, mountPath: /backups}
      volumes:
        - name: backups
          persistentVolumeClaim: {claimName: backups}
