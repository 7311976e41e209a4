apiVersion: apps/v1
kind: Deployment
metadata:
  name: csi-provisioner-webhook
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: csi-provisioner-webhook}
  template:
    metadata:
      labels: {app.kubernetes.io/name: csi-provisioner-webhook}
    spec:
      serviceAccountName: csi-provisioner-webhook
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
            matchLabels: {app.kubernetes.io/name: csi-provisioner-webhook}
      containers:
        - name: webhook
          image: csi-provisioner:0.2.0-ebs
          args: [webhook]
          # AWS_REGION, and credentials unless the service account has a role.
          envFrom:
            - secretRef: {name: aws, optional: true}
          ports:
            - {name: https, containerPort: 9443}
          readinessProbe:
            httpGet: {path: /readyz, port: https, scheme: HTTPS}
          livenessProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            initialDelaySeconds: 30
            periodSeconds: 20
            timeoutSeconds: 10
          resources:
            requests: {cpu: 50m, memory: 128Mi}
            limits: {memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: csi-provisioner-webhook
spec:
  selector: {app.kubernetes.io/name: csi-provisioner-webhook}
  ports:
    - {name: https, port: 443, targetPort: https}
