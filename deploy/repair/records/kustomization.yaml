# Where move, rebind and upgrade-volumes keep their Lease, and the records of what they have begun.
# Do not delete it while one of them is unfinished.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - records.yaml
