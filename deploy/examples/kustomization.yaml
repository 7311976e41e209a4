# Classes and workloads for ../overlays/mock, on two nodes or more. Each file can also be applied alone.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - local.yaml
  - zonal.yaml
  - regional.yaml
  - zone-and-rack.yaml
