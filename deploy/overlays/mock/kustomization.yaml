# The sidecar with the mock driver, for trying ../../examples on a cluster of your own.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: csi-provisioner
resources:
  - ../../base
components:
  - ../../components/mock-nodes
patches:
  - path: driver.yaml
