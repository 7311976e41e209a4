# The backups must outlive the pod: while a PV is being re-created, they are the only record of its disk.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: backups
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 1Gi}
