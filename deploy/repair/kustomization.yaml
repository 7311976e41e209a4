# An account with the least that `move` and `rebind` need. See docs/repair.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - records
  - rbac.yaml
