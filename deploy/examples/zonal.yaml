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
      containers:
        - name: main
          image: busybox:1.37
          command: [sleep, infinity]
          volumeMounts:
            - {name: data, mountPath: /data}
      terminationGracePeriodSeconds: 0
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        storageClassName: zonal
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Gi}
