apiVersion: apps/v1
kind: Deployment
metadata:
  name: csi-provisioner-label-nodes
spec:
  # Two would report every move twice.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: csi-provisioner-label-nodes}
  template:
    metadata:
      labels: {app.kubernetes.io/name: csi-provisioner-label-nodes}
    spec:
      serviceAccountName: csi-provisioner-label-nodes
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: label-nodes
          image: csi-provisioner:0.2.0
          args: [label-nodes, --inventory=/inventory/nodes, --watch, --apply]
          resources:
            requests: {cpu: 50m, memory: 128Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          # The whole folder: the kubelet never updates a subPath.
          volumeMounts:
            - {name: inventory, mountPath: /inventory, readOnly: true}
      volumes:
        - name: inventory
          configMap: {name: inventory}
