apiVersion: batch/v1
kind: Job
metadata:
  name: csi-provisioner-upgrade-volumes
spec:
  backoffLimit: 0
  template:
    spec:
      serviceAccountName: csi-provisioner-upgrade-volumes
      restartPolicy: Never
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: upgrade-volumes
          image: csi-provisioner:0.2.0
          args: [upgrade-volumes]
          resources:
            requests: {cpu: 50m, memory: 128Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
