apiVersion: apps/v1
kind: Deployment
metadata:
  name: csi-provisioner
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: csi-provisioner}
  template:
    metadata:
      labels: {app.kubernetes.io/name: csi-provisioner}
    spec:
      serviceAccountName: csi-provisioner
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: csi-provisioner}
      containers:
        - name: csi-provisioner
          image: csi-provisioner:0.2.0
          args:
            - --csi-address=/csi/csi.sock
            - --leader-election
            - --feature-gates=ReleaseLeaderElectionOnExit=true
            - --http-endpoint=:8080
          env:
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
          ports:
            - {name: http, containerPort: 8080}
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz/leader-election, port: http}
            initialDelaySeconds: 10
            periodSeconds: 20
            timeoutSeconds: 10
          resources:
            requests: {cpu: 50m, memory: 96Mi}
            limits: {memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: socket, mountPath: /csi}
      volumes:
        - name: socket
          emptyDir: {}
