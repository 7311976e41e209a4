# The permissions for --enable-capacity. The pod and its ReplicaSet are read to find the objects' owner.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: Role, name: csi-provisioner}
    patch: |
      - op: add
        path: /rules/-
        value:
          apiGroups: [storage.k8s.io]
          resources: [csistoragecapacities]
          verbs: [list, watch, create, update, delete]
      - op: add
        path: /rules/-
        value: {apiGroups: [""], resources: [pods], verbs: [get]}
      - op: add
        path: /rules/-
        value: {apiGroups: [apps], resources: [replicasets], verbs: [get]}
