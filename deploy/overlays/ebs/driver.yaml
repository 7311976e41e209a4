apiVersion: apps/v1
kind: Deployment
metadata:
  name: csi-provisioner
spec:
  template:
    spec:
      containers:
        # Named first, so that it stays first.
        - name: csi-provisioner
        - name: driver
          image: csi-provisioner:0.2.0-ebs
          command: [csi-ebs-driver]
          args:
            - --endpoint=unix:///csi/csi.sock
          # AWS_REGION, and credentials unless the service account has a role.
          envFrom:
            - secretRef: {name: aws}
          resources:
            requests: {cpu: 50m, memory: 128Mi}
            limits: {memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: socket, mountPath: /csi}
