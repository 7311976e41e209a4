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
        storageClassName: local
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Gi}
