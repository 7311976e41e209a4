# Each volume can be used in one rack of one zone. Rack names may repeat from zone to zone, so the PV names both.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: zone-and-rack
provisioner: mock.csi.example.com
volumeBindingMode: WaitForFirstConsumer
parameters:
  scope: rack
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: zone-and-rack
spec:
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: zone-and-rack}
  template:
    metadata:
      labels: {app: zone-and-rack}
    spec:
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: topology.mock.csi.example.com/zone
              labelSelector:
                matchLabels: {app: zone-and-rack}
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
        storageClassName: zone-and-rack
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Gi}
