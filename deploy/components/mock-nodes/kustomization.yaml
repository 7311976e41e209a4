# The mock driver on every node, registered with the kubelet. The mock and per-node overlays share it.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - nodes.yaml
