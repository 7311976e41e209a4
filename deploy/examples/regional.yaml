# The volume is mirrored in two zones, so its pod can move when one fails. This rules out --strict-topology.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: regional
provisioner: mock.csi.example.com
volumeBindingMode: WaitForFirstConsumer
parameters:
  scope: regional
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: regional
spec:
  replicas: 1
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: regional}
  template:
    metadata:
      labels: {app: regional}
    spec:
      securityContext: {runAsNonRoot: true, runAsUser: 1000, runAsGroup: 1000, fsGroup: 1000}
      containers:
        - name: main
          image: busybox:1.37
          # Each start adds a line to the volume, and `kubectl logs` shows them all.
          command: [sh, -ec, "date >> /data/starts; cat /data/starts; trap exit TERM; sleep infinity & wait"]
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        storageClassName: regional
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Gi}
