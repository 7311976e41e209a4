# Each volume is on one node, and the replicas keep to different nodes.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: local
provisioner: mock.csi.example.com
volumeBindingMode: WaitForFirstConsumer
parameters:
  scope: local
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: local
spec:
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: local}
  template:
    metadata:
      labels: {app: local}
    spec:
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app: local}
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
        storageClassName: local
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Gi}
