# Keeps nodes labelled from the ConfigMap "inventory", which you create: see docs/labelling.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: csi-provisioner-label-nodes
resources:
  - namespace.yaml
  - rbac.yaml
  - deployment.yaml
