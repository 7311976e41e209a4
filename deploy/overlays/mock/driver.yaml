apiVersion: apps/v1
kind: Deployment
metadata:
  name: csi-provisioner
spec:
  template:
    spec:
      containers:
        - name: driver
          image: csi-provisioner:0.2.0
          command: [csi-mock-driver]
          args:
            - --endpoint=unix:///csi/csi.sock
          resources:
            requests: {cpu: 10m, memory: 48Mi}
            limits: {memory: 128Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: socket, mountPath: /csi}
