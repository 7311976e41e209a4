apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: mock.csi.example.com
spec:
  attachRequired: false
  # The kubelet gives the volume to the pod's fsGroup, although it has no filesystem type.
  fsGroupPolicy: File
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: csi-mock-node
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: csi-mock-node}
  template:
    metadata:
      labels: {app.kubernetes.io/name: csi-mock-node}
    spec:
      automountServiceAccountToken: false
      # The kubelet's folders belong to root.
      securityContext:
        runAsUser: 0
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: driver
          image: csi-provisioner:0.2.0
          command: [csi-mock-driver]
          # Each node plays a zone with one rack, so that the examples work on any cluster.
          args:
            - --endpoint=unix:///csi/csi.sock
            - --node-id=$(NODE_NAME)
            - --node-zone=$(NODE_NAME)
            - --node-rack=rack-1
            - --per-node
            - --node-only
            - --state-file=/csi/state.json
            - --data-dir=/csi/volumes
            - --kubelet-registration-path=/var/lib/kubelet/plugins/mock.csi.example.com/csi.sock
            - --plugin-registration-path=/registration
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
          resources:
            requests: {cpu: 10m, memory: 48Mi}
            limits: {memory: 128Mi}
          # Like any node driver, it needs this to make mounts that other pods see.
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: socket, mountPath: /csi}
            - {name: pods, mountPath: /var/lib/kubelet/pods, mountPropagation: Bidirectional}
            - {name: registration, mountPath: /registration}
      volumes:
        - name: socket
          hostPath: {path: /var/lib/kubelet/plugins/mock.csi.example.com, type: DirectoryOrCreate}
        - name: pods
          hostPath: {path: /var/lib/kubelet/pods, type: Directory}
        - name: registration
          hostPath: {path: /var/lib/kubelet/plugins_registry, type: Directory}
