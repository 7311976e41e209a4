# Whoever can create a PV can mount any node's files, so remove this when the conversion is done.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: csi-provisioner-convert-volumes
rules:
  - apiGroups: [""]
    resources: [persistentvolumes]
    verbs: [update, delete, create]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get]
  # Its UID tells one cluster's backups from another's.
  - apiGroups: [""]
    resources: [namespaces]
    resourceNames: [kube-system]
    verbs: [get]
  # For --wait.
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [watch]
  - apiGroups: [storage.k8s.io]
    resources: [csinodes, volumeattachments]
    verbs: [watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: csi-provisioner-convert-volumes
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: csi-provisioner-convert-volumes}
subjects:
  - {kind: ServiceAccount, name: csi-provisioner-upgrade-volumes, namespace: csi-provisioner-upgrade-volumes}
