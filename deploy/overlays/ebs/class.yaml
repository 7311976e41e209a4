apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: ebs-example
provisioner: ebs.csi.aws.com
volumeBindingMode: WaitForFirstConsumer
parameters:
  type: gp3
  encrypted: "true"
