# Each volume can be used throughout one zone, and the replicas keep to different zones.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: zonal
provisioner: mock.csi.example.com
volumeBindingMode: WaitForFirstConsumer
parameters:
  scope: zonal
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: zonal
spec:
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: zonal}
  template:
    metadata:
      labels: {app: zonal}
    spec:
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: topology.mock.csi.example.com/zone
              labelSelector:
                matchLabels: {app: zonal}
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
        storageClassName: zonal
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Gi}
