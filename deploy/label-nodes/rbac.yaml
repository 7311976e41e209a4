apiVersion: v1
kind: ServiceAccount
metadata:
  name: csi-provisioner-label-nodes
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: csi-provisioner-label-nodes
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch, patch]
  # To find what a move breaks. Anti-affinity can select namespaces by their labels.
  - apiGroups: [""]
    resources: [pods, persistentvolumes, namespaces]
    verbs: [list]
  - apiGroups: [""]
    resources: [events]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: csi-provisioner-label-nodes
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: csi-provisioner-label-nodes}
subjects:
  - {kind: ServiceAccount, name: csi-provisioner-label-nodes, namespace: csi-provisioner-label-nodes}
