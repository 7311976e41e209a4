apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: csi-test-snapshotter
rules:
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    verbs: [create]
  - apiGroups: [snapshot.storage.k8s.io]
    resources: ["*"]
    verbs: [get, list, create, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: csi-test-snapshotter
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: csi-test-snapshotter}
subjects:
  - {kind: ServiceAccount, name: csi-provisioner, namespace: csi-provisioner}
