apiVersion: v1
kind: ServiceAccount
metadata:
  name: csi-provisioner-repair
  namespace: csi-provisioner-repair
---
# Whoever can create a PV can mount any node's files, so bind this only to administrators.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: csi-provisioner-repair
rules:
  # The plan: where each pod could run.
  - apiGroups: [""]
    resources: [nodes, namespaces, pods]
    verbs: [list]
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [list]
  - apiGroups: [apps]
    resources: [statefulsets]
    verbs: [get, list]
  - apiGroups: [storage.k8s.io]
    resources: [csinodes, csidrivers, csistoragecapacities]
    verbs: [list]
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses, volumeattachments]
    verbs: [get, list]
  # Replacing a PV. Claims are created and deleted only as temporary ones, and by a rebind of one that does not exist.
  - apiGroups: [""]
    resources: [persistentvolumes]
    verbs: [get, list, create, update, patch, delete]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get, list, create, patch, delete]
  - apiGroups: [""]
    resources: [persistentvolumeclaims/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
  # Only for `move`. Events say why a restore fails.
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshotclasses]
    verbs: [list]
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshots]
    verbs: [get, create, delete]
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshotcontents]
    verbs: [get, patch, delete]
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: csi-provisioner-repair
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: csi-provisioner-repair}
subjects:
  - {kind: ServiceAccount, name: csi-provisioner-repair, namespace: csi-provisioner-repair}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: csi-provisioner-repair
  namespace: csi-provisioner-repair
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: records}
subjects:
  - {kind: ServiceAccount, name: csi-provisioner-repair, namespace: csi-provisioner-repair}
