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
    verbs: [list, patch]
  - apiGroups: [""]
    resources: [persistentvolumeclaims/status]
    verbs: [patch]
  # Its UID shows whether an unfinished conversion in --backup-dir is this cluster's.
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
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: csi-provisioner-convert-volumes
  namespace: csi-provisioner-repair
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: records}
subjects:
  - {kind: ServiceAccount, name: csi-provisioner-upgrade-volumes, namespace: csi-provisioner-upgrade-volumes}
