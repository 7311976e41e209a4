# The driver of ../root-driver, with the test snapshotter beside it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../root-driver
  - rbac.yaml
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: csi-provisioner, namespace: csi-provisioner}
      spec:
        replicas: 1  # The snapshotter elects no leader.
        template:
          spec:
            containers:
              - name: snapshotter
                image: csi-provisioner:under-test
                command: [csi-test-snapshotter, --endpoint=unix:///csi/csi.sock]
                securityContext: {runAsUser: 0}
                volumeMounts:
                  - {name: socket, mountPath: /csi}
