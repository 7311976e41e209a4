apiVersion: v1
kind: Namespace
metadata:
  name: csi-provisioner-webhook
