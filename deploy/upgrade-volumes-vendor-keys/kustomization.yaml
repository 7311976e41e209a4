# The Job of ../upgrade-volumes, set up to convert vendor keys. It prints the plan. Add --apply in job.yaml to carry it out.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../upgrade-volumes
  - ../repair/records
  - rbac.yaml
patches:
  - path: job.yaml
