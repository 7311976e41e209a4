"""The objects of a cluster in use, with the bulk that a cloud's kubelets and controllers give them."""

import hashlib
import uuid

from provisioner.devcluster import objects
from provisioner.devcluster.objects import DRIVER, DRIVER_ZONE, HOSTNAME, PROVISIONER, ZONE, Object
from provisioner.volumes.pv import DELETION_SECRET

LOCAL_DRIVER = "local.csi.example.com"
LOCAL_KEY = f"topology.{LOCAL_DRIVER}/node"
RESIDENTS = "residents"
ZONAL, IMMEDIATE, LOCAL = "zonal", "immediate", "local"
BEAT = "report number "
_ZONES = ("north-1a", "north-1b", "north-1c")
_THEN = "2025-03-01T08:00:00Z"
_IMAGES = 30


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def node_name(number: int) -> str:
    return f"ip-10-{number // 250}-{number % 250}-17.north-1.compute.internal"


def _zone(node_number: int) -> str:
    return _ZONES[node_number % len(_ZONES)]


def classes() -> list[Object]:
    return [
        objects.storage_class(ZONAL),
        objects.storage_class(IMMEDIATE, immediate=True),
        objects.storage_class(LOCAL, LOCAL_DRIVER),
    ]


def node(number: int) -> Object:
    name, zone, serial = node_name(number), _zone(number), _digest(f"node {number}")
    machine = ("general.2xlarge", "compute.4xlarge", "memory.2xlarge", "general.8xlarge")[number % 4]
    labels = {
        HOSTNAME: name,
        LOCAL_KEY: name,
        **dict.fromkeys((ZONE, DRIVER_ZONE, "failure-domain.beta.kubernetes.io/zone"), zone),
        **dict.fromkeys(("topology.kubernetes.io/region", "failure-domain.beta.kubernetes.io/region"), "north-1"),
        **dict.fromkeys(("kubernetes.io/arch", "beta.kubernetes.io/arch"), "amd64"),
        **dict.fromkeys(("kubernetes.io/os", "beta.kubernetes.io/os"), "linux"),
        **dict.fromkeys(("node.kubernetes.io/instance-type", "beta.kubernetes.io/instance-type"), machine),
        "cloud.example.com/instance-id": f"i-{serial[:17]}",
        "cloud.example.com/instance-family": machine.partition(".")[0],
        "cloud.example.com/capacity-type": "spot" if number % 5 else "on-demand",
        "cloud.example.com/node-group": f"group-{number % 40}",
        "cloud.example.com/node-image": f"image-{_digest(str(number % 3))[:17]}",
        "cloud.example.com/launch-template": f"template-{number % 40}",
        "example.com/team": f"team-{number % 25}",
    }
    annotations = {
        "csi.volume.kubernetes.io/nodeid": f'{{"{DRIVER}":"i-{serial[:17]}","{LOCAL_DRIVER}":"{name}"}}',
        "node.alpha.kubernetes.io/ttl": "300",
        "volumes.kubernetes.io/controller-managed-attach-detach": "true",
    }
    return {
        "metadata": {"name": name, "labels": labels, "annotations": annotations},
        "spec": {"providerID": f"cloud:///{zone}/i-{serial[:17]}"},
        "status": _node_status(number, serial),
    }


def _node_status(number: int, serial: str) -> Object:
    resources = {"cpu": "16", "memory": "64Gi", "ephemeral-storage": "200Gi", "hugepages-2Mi": "0", "pods": "110"}
    times = {"lastHeartbeatTime": _THEN, "lastTransitionTime": _THEN}
    conditions = [
        {
            "type": f"{what}Pressure",
            "status": "False",
            "reason": f"No{what}Pressure",
            "message": "Within limits",
            **times,
        }
        for what in ("Memory", "Disk", "PID")
    ]
    ready = {"type": "Ready", "status": "True", "reason": "KubeletReady", "message": f"{BEAT}{0:08}", **times}
    images = [f"registry.example.com/team-{n % 25}/service-{n % 200}" for n in range(number, number + _IMAGES)]
    return {
        "capacity": resources,
        "allocatable": resources,
        "conditions": [*conditions, ready],
        "addresses": [
            {"type": "InternalIP", "address": f"10.{number // 250 % 256}.{number % 250}.17"},
            *({"type": kind, "address": node_name(number)} for kind in ("Hostname", "InternalDNS")),
        ],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": 10250}},
        "nodeInfo": {
            "machineID": serial[:32],
            "systemUUID": str(uuid.UUID(serial[:32])),
            "bootID": str(uuid.UUID(serial[32:])),
            "kernelVersion": "6.12.40",
            "osImage": "Example Linux 2025",
            "containerRuntimeVersion": "containerd://2.1.4",
            "kubeletVersion": "v1.34.1",
            "operatingSystem": "linux",
            "architecture": "amd64",
        },
        "images": [
            {"names": [f"{image}@sha256:{_digest(image)}", f"{image}:2.14.0"], "sizeBytes": 48_000_000 + number}
            for image in images
        ],
    }


def csi_node(number: int) -> Object:
    """Both drivers run on every node: one has a segment for each zone, the other a segment for each node."""
    name = node_name(number)
    keys = {DRIVER: DRIVER_ZONE, LOCAL_DRIVER: LOCAL_KEY}
    drivers = [{"name": driver, "nodeID": name, "topologyKeys": [key]} for driver, key in keys.items()]
    return objects.named("CSINode", name, spec={"drivers": drivers})


def _volume_name(number: int) -> str:
    return f"pvc-{uuid.UUID(_digest(f'volume {number}')[:32])}"


def bound_claim(number: int, node_number: int) -> Object:
    annotations = {
        "pv.kubernetes.io/bind-completed": "yes",
        "pv.kubernetes.io/bound-by-controller": "yes",
        PROVISIONER.replace("volume.", "volume.beta."): DRIVER,
    }
    labels = {"app.kubernetes.io/name": f"store-{number // 5}"}
    return objects.claim(
        f"data-store-{number // 5}-{number % 5}",
        ZONAL,
        node=node_name(node_number),
        driver=DRIVER,
        namespace=RESIDENTS,
        metadata={"annotations": annotations, "labels": labels, "finalizers": ["kubernetes.io/pvc-protection"]},
        volumeName=_volume_name(number),
    )


def bound_volume(number: int, node_number: int, claim_name: str, claim_uid: str) -> Object:
    place = {"matchExpressions": [{"key": DRIVER_ZONE, "operator": "In", "values": [_zone(node_number)]}]}
    finalizers = [
        "external-provisioner.volume.kubernetes.io/finalizer",
        "kubernetes.io/pv-protection",
        f"external-attacher/{DRIVER.replace('.', '-')}",
    ]
    spec = {
        "accessModes": ["ReadWriteOnce"],
        "capacity": {"storage": "1Gi"},
        "claimRef": {"kind": "PersistentVolumeClaim", "namespace": RESIDENTS, "name": claim_name, "uid": claim_uid},
        "csi": {
            "driver": DRIVER,
            "fsType": "ext4",
            "volumeHandle": f"vol-{_digest(f'disk {number}')[:17]}",
            "volumeAttributes": {"storage.kubernetes.io/csiProvisionerIdentity": f"1740816000000-4711-{DRIVER}"},
        },
        "nodeAffinity": {"required": {"nodeSelectorTerms": [place]}},
        "persistentVolumeReclaimPolicy": "Delete",
        "storageClassName": ZONAL,
    }
    metadata = {"annotations": {"pv.kubernetes.io/provisioned-by": DRIVER}, "finalizers": finalizers}
    return objects.named("PersistentVolume", _volume_name(number), metadata=metadata, spec=spec)


def released_volume(claim_name: str) -> Object:
    """The PV of a claim that is gone, as it is when the attacher and Kubernetes have taken their finalizers off."""
    volume = bound_volume(0, 0, claim_name, str(uuid.uuid4()))
    volume["metadata"] |= {"name": f"pvc-{uuid.uuid4()}", "finalizers": volume["metadata"]["finalizers"][:1]}
    volume["metadata"]["annotations"] |= {f"{DELETION_SECRET}{part}": "" for part in ("name", "namespace")}
    volume["spec"]["claimRef"]["namespace"] = objects.APPS
    volume["spec"]["csi"]["volumeHandle"] = f"vol-{_digest(claim_name)[:17]}"
    return volume


def attachment(number: int, node_number: int) -> Object:
    source = {"persistentVolumeName": _volume_name(number)}
    spec = {"attacher": DRIVER, "nodeName": node_name(node_number), "source": source}
    return objects.named("VolumeAttachment", f"csi-{_digest(f'attachment {number}')}", spec=spec)
