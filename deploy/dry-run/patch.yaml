# A strategic merge patch that adds a dry run beside the Go sidecar, in a driver's Deployment, StatefulSet or DaemonSet.
# Copy the Go sidecar's args, env, volumeMounts and securityContext into it: those below are the commonest.
# It has no probes, so that it has no say in whether the pod is ready while it runs.
spec:
  template:
    spec:
      containers:
        - name: csi-provisioner-dry-run
          image: csi-provisioner:0.2.0
          args:
            - --dry-run
            - --dry-run-endpoint=:9819
            # The Go sidecar's arguments, unchanged. Its --http-endpoint is not opened here.
            - --csi-address=/csi/csi.sock
            - --leader-election
          ports:
            - {name: dry-run, containerPort: 9819}
          resources:
            requests: {cpu: 10m, memory: 96Mi}
            limits: {memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
          volumeMounts:
            - {name: socket-dir, mountPath: /csi}
