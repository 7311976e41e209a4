# Make one for each driver: change the selector, the port's name and the label `driver`.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: csi-provisioner
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: csi-provisioner}
  podMetricsEndpoints:
    - port: http
      path: /metrics
      # The alerts and the dashboard select by `job` and group by `driver`.
      relabelings:
        - {action: replace, targetLabel: job, replacement: csi-provisioner}
        - {action: replace, targetLabel: driver, replacement: mock.csi.example.com}
