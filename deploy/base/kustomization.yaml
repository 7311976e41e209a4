# The sidecar without a driver. An overlay adds a container that serves /csi/csi.sock.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: csi-provisioner
resources:
  - namespace.yaml
  - rbac.yaml
  - deployment.yaml
