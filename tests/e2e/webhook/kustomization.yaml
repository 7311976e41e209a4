# deploy/webhook for another driver than EBS, as docs/labelling.md describes it. The driver starts with one disk.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../../deploy/webhook
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: csi-provisioner-webhook, namespace: csi-provisioner-webhook}
      spec:
        template:
          spec:
            containers:
              - name: webhook
                args: [webhook, --csi-address=/csi/csi.sock]
                volumeMounts:
                  - {name: socket, mountPath: /csi}
              - name: driver
                image: csi-provisioner:under-test
                command: [sh, -ec]
                args:
                  - |
                    segment='{"topology.kubernetes.io/zone": "'$ZONE'"}'
                    echo '{"disks": {"old": {"id": "old", "name": "old", "segments": ['$segment']}}}' > /csi/disks.json
                    exec csi-mock-driver --endpoint=/csi/csi.sock --state-file=/csi/disks.json
                envFrom:
                  - configMapRef: {name: disk}
                volumeMounts:
                  - {name: socket, mountPath: /csi}
            volumes:
              - {name: socket, emptyDir: {}}
