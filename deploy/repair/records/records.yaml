apiVersion: v1
kind: Namespace
metadata:
  name: csi-provisioner-repair
---
# A later run creates the PVs that a record names, so give this only to those who may create PVs.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: records
  namespace: csi-provisioner-repair
rules:
  - apiGroups: [""]
    resources: [secrets]
    verbs: [list, create, update, delete]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, create, update]
