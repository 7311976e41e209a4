# The sidecar with csi-ebs-driver, which makes and deletes volumes but cannot mount them. It has the name of AWS's
# driver, so it must not run beside that driver's controller. Production clusters use ../../swap instead.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: csi-provisioner
resources:
  - ../../base
  - class.yaml
patches:
  - path: driver.yaml
  - target: {kind: Deployment, name: csi-provisioner}
    patch: |
      - {op: test, path: /spec/template/spec/containers/0/name, value: csi-provisioner}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --timeout=60s}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --default-fstype=ext4}
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --extra-create-metadata}
