# The admission webhook, set up for EBS. docs/labelling.md says how to serve another driver.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: csi-provisioner-webhook
resources:
  - namespace.yaml
  - rbac.yaml
  - deployment.yaml
  - configuration.yaml
