# Alerts and scraping for the Prometheus Operator, and a dashboard for Grafana's sidecar. See docs/monitoring.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: csi-provisioner
resources:
  - podmonitor.yaml
  - alerts.yaml
configMapGenerator:
  - name: csi-provisioner-dashboard
    files: [csi-provisioner.json=dashboard.json]
    options:
      disableNameSuffixHash: true
      labels: {grafana_dashboard: "1"}
