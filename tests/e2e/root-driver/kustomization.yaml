# A driver as most vendors ship theirs: its controller pod names no user, so the socket belongs to root.
# All its parts share one back end, the folder /var/lib/csi-mock, which must be the same on every node.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../../deploy/overlays/mock
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: csi-provisioner, namespace: csi-provisioner}
      spec:
        template:
          spec:
            securityContext: null
            # A process can send no SIGKILL to PID 1 of its own namespace.
            shareProcessNamespace: true
            containers:
              - name: csi-provisioner
                securityContext: null
              - name: driver
                securityContext: null
                args:
                  - --endpoint=unix:///csi/csi.sock
                  - --state-file=/storage/disks.json
                  - --data-dir=/storage/volumes
                volumeMounts:
                  - {name: storage, mountPath: /storage}
            volumes:
              - name: storage
                hostPath: {path: /var/lib/csi-mock, type: Directory}
  - target: {kind: DaemonSet}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --data-dir=/storage/volumes}
      - {op: add, path: /spec/template/spec/containers/0/volumeMounts/-, value: {name: storage, mountPath: /storage}}
      - op: add
        path: /spec/template/spec/volumes/-
        value: {name: storage, hostPath: {path: /var/lib/csi-mock, type: Directory}}
