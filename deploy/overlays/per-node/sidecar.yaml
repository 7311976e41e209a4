apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: csi-mock-node
spec:
  template:
    spec:
      serviceAccountName: csi-provisioner
      automountServiceAccountToken: true
      containers:
        - name: driver
          args:
            - --endpoint=unix:///csi/csi.sock
            - --node-id=$(NODE_NAME)
            - --per-node
            - --capacity=100Gi
            - --state-file=/csi/disks.json
            - --data-dir=/csi/volumes
            - --kubelet-registration-path=/var/lib/kubelet/plugins/mock.csi.example.com/csi.sock
            - --plugin-registration-path=/registration
        # It runs as root like the rest of the pod, because the driver's socket belongs to root.
        - name: csi-provisioner
          image: csi-provisioner:0.2.0
          args:
            - --csi-address=/csi/csi.sock
            - --node-deployment
            - --strict-topology
            - --immediate-topology=false
            - --enable-capacity
            - --capacity-ownerref-level=0
            - --http-endpoint=:8080
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
          ports:
            - {name: http, containerPort: 8080}
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            initialDelaySeconds: 10
            periodSeconds: 20
            timeoutSeconds: 10
          resources:
            requests: {cpu: 20m, memory: 96Mi}
            limits: {memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: socket, mountPath: /csi}
