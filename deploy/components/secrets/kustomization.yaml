# For classes that name a provisioner secret. Where all such Secrets are in one namespace, a Role there is enough.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: ClusterRole, name: csi-provisioner}
    patch: |
      - op: add
        path: /rules/-
        value: {apiGroups: [""], resources: [secrets], verbs: [get]}
