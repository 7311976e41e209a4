# A Job that prints the plan. Add --apply in job.yaml to carry it out.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: csi-provisioner-upgrade-volumes
resources:
  - namespace.yaml
  - rbac.yaml
  - job.yaml
