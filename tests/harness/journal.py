"""The journal as the API server has it, and the promise that it serves."""

import time
import uuid

from provisioner.devcluster import objects
from provisioner.devcluster.objects import CSI, DRIVER
from provisioner.kube.api.types import Reference
from provisioner.sidecar.journal import format as stored
from provisioner.volumes.volume_request import VolumeRequest


def pages(api):
    return api.list("Lease", CSI, labels=stored.JOURNAL_LABEL)


def annotations(api, prefix=""):
    notes = (page["metadata"].get("annotations", {}) for page in pages(api))
    return {key: text for some in notes for key, text in some.items() if key.startswith(prefix)}


def entries(api, claim=None):
    """The texts of the stored entries by their keys: all, or those of one claim."""
    return annotations(api, stored.ENTRY + (claim["metadata"]["uid"] if claim else ""))


def volume_request(name="data", uid=None, **fields):
    uid = uid or str(uuid.uuid4())
    usual = {
        "name": f"pvc-{uid}",
        "claim": Reference("v1", "PersistentVolumeClaim", objects.APPS, name, uid),
        "class_name": "fast",
        "class_uid": "c1a55000-0000-4000-8000-000000000000",
        "provisioner": DRIVER,
        "reclaim_policy": "Delete",
        "size": 1 << 30,
        "access_modes": ("ReadWriteOnce",),
        "csi_access_modes": (1,),
    }
    return VolumeRequest(**usual | fields)


def entry(request, age=0, **fields):
    """The annotation that an earlier run would have left for this request."""
    text, _ = stored.encode(stored.Record(request, None, time.time() - age, **{"volumes_version": "1"} | fields))
    return {f"{stored.ENTRY}{request.claim.uid}.00000000": text}


def page(notes, number=0):
    metadata = {"labels": stored.page_labels(DRIVER), "annotations": notes}
    return objects.named("Lease", stored.page_name(DRIVER, "", number), CSI, metadata=metadata)


def store_page(api, notes, number=0):
    """As an earlier run would have left it, which gives a page its own UID."""
    metadata = api.create(page({}, number))["metadata"]
    notes = notes | {stored.PAGE_UID: metadata["uid"]}
    return api.patch("Lease", metadata["name"], {"metadata": {"annotations": notes}}, CSI)


def claim_of(request):
    """Enough of the request's claim to look up its events."""
    return objects.named("PersistentVolumeClaim", request.claim.name, objects.APPS, metadata={"uid": request.claim.uid})


def balanced(api, driver, count):
    """There are this many disks, each has one PV, and no entry could change that. For `eventually`."""
    assert not entries(api)
    handles = sorted(pv["spec"]["csi"]["volumeHandle"] for pv in api.list("PersistentVolume"))
    assert handles == sorted(disk.id for disk in driver.disks())
    assert len(handles) == count
    return True
