apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: csi-provisioner-webhook
webhooks:
  - name: volumes.csi-provisioner.local
    admissionReviewVersions: [v1]
    sideEffects: None
    # Affinity cannot be edited later, so a PV that cannot be checked is refused.
    failurePolicy: Fail
    timeoutSeconds: 10
    reinvocationPolicy: IfNeeded
    clientConfig:
      service: {name: csi-provisioner-webhook, namespace: csi-provisioner-webhook, path: /mutate}
    rules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [persistentvolumes]
        operations: [CREATE]
    matchConditions:
      - name: csi-provisioner/made-by-hand
        expression: >-
          !has(object.metadata.annotations) || !("pv.kubernetes.io/provisioned-by" in object.metadata.annotations)
      # The webhook rewrites the condition of this name to list the drivers that it serves.
      - name: csi-provisioner/served-drivers
        expression: >-
          has(object.spec.csi) ? object.spec.csi.driver in ["ebs.csi.aws.com"] : has(object.spec.awsElasticBlockStore)
