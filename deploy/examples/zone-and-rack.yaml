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
        storageClassName: zone-and-rack
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Gi}
