# One sidecar on every node, beside a driver whose volumes are local: here the mock. There is no central Deployment.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: csi-provisioner
resources:
  - ../../base
components:
  - ../../components/capacity
  - ../../components/mock-nodes
patches:
  - target: {kind: Deployment, name: csi-provisioner}
    patch: |
      {$patch: delete, apiVersion: apps/v1, kind: Deployment, metadata: {name: csi-provisioner}}
  - target: {kind: CSIDriver}
    patch: |
      - {op: add, path: /spec/storageCapacity, value: true}
  - target: {kind: DaemonSet}
    path: sidecar.yaml
