apiVersion: v1
kind: ServiceAccount
metadata:
  name: csi-provisioner-webhook
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: csi-provisioner-webhook
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  - apiGroups: [storage.k8s.io]
    resources: [csinodes]
    verbs: [list, watch]
  # Update: for the caBundle and the list of served drivers.
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [csi-provisioner-webhook]
    verbs: [get, list, watch, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: csi-provisioner-webhook
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: csi-provisioner-webhook}
subjects:
  - {kind: ServiceAccount, name: csi-provisioner-webhook, namespace: csi-provisioner-webhook}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: csi-provisioner-webhook
rules:
  # For its own certificate. Create and patch: it makes the Secret by server-side apply, which keeps to the name.
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [csi-provisioner-webhook]
    verbs: [get, list, watch, create, patch, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: csi-provisioner-webhook
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: csi-provisioner-webhook}
subjects:
  - {kind: ServiceAccount, name: csi-provisioner-webhook, namespace: csi-provisioner-webhook}
