# A test holds these roles to provisioner/sidecar/permissions.py.
# Reading Secrets and publishing capacity are in ../components.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: csi-provisioner
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: csi-provisioner
rules:
  - apiGroups: [""]
    resources: [persistentvolumes]
    verbs: [get, list, watch, create, patch, delete]
  # Update: to hand a claim back to the scheduler, and to protect the source of a clone.
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get, list, watch, update]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch]
  # List: to learn after a restart whether another sidecar has served a claim.
  - apiGroups: [""]
    resources: [events]
    verbs: [list, create, patch]
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses]
    verbs: [get, list, watch]
  - apiGroups: [storage.k8s.io]
    resources: [csinodes, volumeattachments]
    verbs: [list, watch]
  - apiGroups: [storage.k8s.io]
    resources: [volumeattributesclasses]
    verbs: [get]
  # Update: to protect the source of a restore.
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshots]
    verbs: [get, list, update]
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshotcontents]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: csi-provisioner
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: csi-provisioner}
subjects:
  - {kind: ServiceAccount, name: csi-provisioner}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: csi-provisioner
rules:
  # For leader election and the journal.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list, create, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: csi-provisioner
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: csi-provisioner}
subjects:
  - {kind: ServiceAccount, name: csi-provisioner}
