"""A sound cluster as Kubernetes writes it, with its finalizers, conditions and the Warnings of a bumpy start."""

from provisioner.devcluster import objects
from provisioner.devcluster.objects import APPS, DRIVER, ZONE, named
from tests.unit.diagnose.scenes import ago, attachment, bound, in_place, lease, stored, warning

MINUTE, HOUR, DAY = 60, 3600, 86400
CLAIM, VOLUME, POD, SET = "data-db-0", "pv-data-db-0", "db-0", "db"
POD_CONDITIONS = ("PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady", "PodScheduled")


def condition(kind, status="True", age=10 * MINUTE, **fields):
    return {"type": kind, "status": status, "lastProbeTime": None, "lastTransitionTime": ago(age), **fields}


def warned(obj, reason, message, age=MINUTE):
    return warning(obj, reason, message) | {"lastTimestamp": ago(age)}


class Dump:
    """A StatefulSet of one pod, which has been ready for ten minutes. Each test changes its own."""

    def __init__(self):
        self.node, self.csi_node, *others = (stored(one, DAY) for one in objects.zonal_nodes("ab"))
        self.node["status"]["conditions"] = [condition("DiskPressure", "False"), condition("Ready")]
        self.driver = stored(named("CSIDriver", DRIVER, spec={"attachRequired": True}), DAY)
        self.claim, self.volume = self._bound_claim()
        self.pod = self._pod()
        self.attachment = stored(attachment(VOLUME, "a-1", attached=True), HOUR, finalizers=["external-attacher/mock"])
        status = {"observedGeneration": 2, "replicas": 1, "readyReplicas": 1, "updatedReplicas": 1}
        self.stateful_set = stored(objects.stateful_set(SET, "late", 1), HOUR, status=status, generation=2)
        self.objects = [
            *(self.node, self.csi_node, *others, self.driver, self.claim, self.volume, self.pod, self.attachment),
            self.stateful_set,
            stored(objects.storage_class("late", allowVolumeExpansion=True), DAY),
            lease(0, "a-1", "kube-node-lease"),
            lease(0),
            warned(self.stateful_set, "FailedCreate", "exceeded quota", 20 * MINUTE),
            warned(self.claim, "ProvisioningFailed", "timed out", 15 * MINUTE),
            warned(self.claim, "VolumeResizeFailed", "the disk is busy", 12 * MINUTE),
            warned(self.claim, "Tremor", "long ago", 50 * MINUTE),
            warned(self.pod, "FailedScheduling", "no room", 14 * MINUTE),
            warned(self.pod, "FailedMount", "not attached yet", 11 * MINUTE),
            warned(self.pod, "Unhealthy", "one probe failed", 2 * MINUTE),
        ]

    def _bound_claim(self):
        claim, volume = bound(
            CLAIM, in_place(ZONE, "a"), storageClassName="late", persistentVolumeReclaimPolicy="Delete"
        )
        status = {
            "accessModes": ["ReadWriteOnce"],
            "capacity": {"storage": "1Gi"},
            "allocatedResources": {"storage": "1Gi"},
            "conditions": [condition("Unused", "False")],
        }
        claim = stored(claim, HOUR, status=status, finalizers=["kubernetes.io/pvc-protection", "example.com/backup"])
        claim["spec"] |= {"storageClassName": "late", "resources": {"requests": {"storage": "1000M"}}}
        finalizers = ["kubernetes.io/pv-protection", "external-provisioner.volume.kubernetes.io/finalizer"]
        volume = stored(volume, HOUR - 1, status={"lastPhaseTransitionTime": ago(HOUR)}, finalizers=finalizers)
        volume["spec"]["claimRef"]["uid"] = claim["metadata"]["uid"]
        return claim, volume

    def _pod(self):
        gate = "target-health.example.com/db"
        status = {
            "observedGeneration": 1,
            "startTime": ago(HOUR),
            "conditions": [*map(condition, (*POD_CONDITIONS, gate)), condition("DisruptionTarget", "False")],
            "containerStatuses": [{"name": "main", "ready": True, "state": {"running": {"startedAt": ago(HOUR)}}}],
        }
        pod = objects.pod(POD, [CLAIM], nodeName="a-1", readinessGates=[{"conditionType": gate}])
        return stored(pod, HOUR, "Running", status, generation=1)

    def add(self, *more):
        self.objects += more

    def drop(self, *kinds):
        self.objects = [one for one in self.objects if one["kind"] not in kinds]

    def set(self, path, value):
        """`claim.status.phase`, for instance. A list gets the value as one more item."""
        first, *steps, last = path.split(".")
        place = getattr(self, first)
        for step in steps:
            place = place.setdefault(step, {})
        is_item = isinstance(place.get(last), list) and not isinstance(value, list)
        place[last] = [*place[last], value] if is_item else value

    def grow(self, *conditions, **status):
        self.set("claim.spec.resources.requests.storage", "5Gi")
        self.claim["status"] |= {"conditions": list(conditions), **status}

    def delete_claim(self, *finalizers):
        self.claim["metadata"] |= {"deletionTimestamp": ago(HOUR), "finalizers": list(finalizers)}

    def stop_pod(self):
        self.drop("Pod", "VolumeAttachment", "StatefulSet")
        self.add(stored(objects.pod("other", nodeName="a-1"), HOUR, "Running"))

    def replace_pod(self, **spec):
        """The pod's successor, which has been Pending for an hour."""
        self.stop_pod()
        self.pod = stored(objects.pod(POD, [CLAIM], **spec), HOUR, "Pending", uid="successor")
        self.add(self.pod)

    def release(self):
        self.stop_pod()
        self.drop("PersistentVolumeClaim")
        self.set("volume.status.phase", "Released")


def snapshot(name, claim_name, **status):
    spec = {"source": {"persistentVolumeClaimName": claim_name}, "volumeSnapshotClassName": "snaps"}
    made = named("VolumeSnapshot", name, APPS, apiVersion="snapshot.storage.k8s.io/v1", spec=spec)
    return stored(made, HOUR, status={"readyToUse": False, **status})
