"""Each plugin's volume source: made from a CSI source, and read back as the driver's volume id."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote

from provisioner.kube.api.plugins import InTreeSources
from provisioner.kube.api.types import Volume
from provisioner.topology.intree.zones import GCE_ZONES, NotConvertible
from provisioner.topology.segments import BETA_ZONE, ZONE
from provisioner.topology.zone_labels import ZONE_JOINT

Json = dict[str, Any]
Fields = Mapping[str, object]
RESOURCE_GROUP = "kubernetes.io/azure-file-resource-group"


class InTreeSource(NamedTuple):
    of: Callable[[InTreeSources], Fields | None]
    store: Callable[[Json, Json], None]  # Puts the source for a CSI source into a PV.
    handle: Callable[[Fields, Volume], str]


def _text(source: Fields, name: str) -> str:
    value = source.get(name)
    if not value or not isinstance(value, str):
        raise NotConvertible(f"its source has no {name}")
    return value


def _mounting(csi: Json, *names: str) -> Json:
    return {name: csi[name] for name in names or ("fsType", "readOnly") if csi.get(name)}


def _attributes(csi: Json) -> dict[str, str]:
    return csi.get("volumeAttributes") or {}


def _any_case(csi: Json) -> dict[str, str]:
    return {key.lower(): value for key, value in sorted(_attributes(csi).items()) if value}


def _partition(csi: Json) -> Json:
    text = _attributes(csi).get("partition") or "0"
    if not re.fullmatch(r"\+?[0-9]{1,9}", text):
        raise NotConvertible(f"its partition {text!r} is not a number")
    return {"partition": int(text)} if int(text) else {}


def _store_ebs(csi: Json, pv: Json) -> None:
    pv["spec"]["awsElasticBlockStore"] = {"volumeID": csi["volumeHandle"], **_mounting(csi), **_partition(csi)}


def _ebs_handle(source: Fields, _: Volume) -> str:
    name = _text(source, "volumeID")
    if not name.startswith("aws://"):
        return name
    if found := re.fullmatch(r"aws://[^/]*/+(vol-[^/?#]*)/*(?:[?#].*)?", unquote(name)):
        return found[1]
    raise NotConvertible(f"its volumeID {name!r} is neither vol-ID nor aws://ZONE/vol-ID")


def _store_gce(csi: Json, pv: Json) -> None:
    found = re.match(r"(?:[^/]*/){5}([^/]+)", csi["volumeHandle"])
    if not found:
        raise NotConvertible("its id is not like projects/PROJECT/zones/ZONE/disks/NAME")
    pv["spec"]["gcePersistentDisk"] = {"pdName": found[1], **_mounting(csi), **_partition(csi)}


def _gce_handle(source: Fields, volume: Volume) -> str:
    """The source has only the disk's name. The driver fills in what is UNSPECIFIED."""
    labels = volume.metadata.labels
    zones = (labels.get(BETA_ZONE) or labels.get(ZONE) or "UNSPECIFIED").split(ZONE_JOINT)
    place = f"regions/{GCE_ZONES.region(zones)}" if len(zones) > 1 else f"zones/{zones[0]}"
    return f"projects/UNSPECIFIED/{place}/disks/{_text(source, 'pdName')}"


def _store_azure_disk(csi: Json, pv: Json) -> None:
    uri = csi["volumeHandle"]
    attributes = _any_case(csi)
    managed = r".*/subscriptions/.*/resourceGroups/.*/providers/Microsoft\.Compute/disks/(.+)"
    found = re.fullmatch(r"http.*://.*/vhds/(.+)" if uri.lower().startswith("http") else managed, uri)
    if not found:
        raise NotConvertible(
            "its id is not like /subscriptions/ID/resourceGroups/GROUP/providers/Microsoft.Compute/disks/NAME"
        )
    pv["spec"]["azureDisk"] = {
        "diskName": found[1],
        "diskURI": uri,
        "kind": "Managed",
        "fsType": attributes.get("fstype") or csi.get("fsType", ""),  # Left out, it would default to ext4.
        "readOnly": bool(csi.get("readOnly")),
        **({"cachingMode": attributes["cachingmode"]} if "cachingmode" in attributes else {}),
    }


def _azure_disk_handle(source: Fields, _: Volume) -> str:
    kind = source.get("kind", "Managed")
    if str(kind).lower() != "managed":
        raise NotConvertible(f"its kind is {kind}, and the driver serves only Managed disks")
    return _text(source, "diskURI")


def _store_azure_file(csi: Json, pv: Json) -> None:
    attributes = _any_case(csi)
    share = attributes.get("sharename")
    secret = attributes.get("secretname")
    namespace = attributes.get("secretnamespace", "default")
    staging = csi.get("nodeStageSecretRef") or {}
    if staging.get("name"):
        secret = staging["name"]
        namespace = staging.get("namespace", "")
    if not (share and secret):
        if csi["volumeHandle"].count("#") < 2:
            raise NotConvertible("its id is not like GROUP#ACCOUNT#SHARE")
        group, account, named_share = csi["volumeHandle"].split("#")[:3]
        share = share or named_share
        secret = secret or f"azure-storage-account-{account}-secret"
        if group:
            pv["metadata"].setdefault("annotations", {})[RESOURCE_GROUP] = group
    source = {"shareName": share, "secretName": secret, "secretNamespace": namespace}
    pv["spec"]["azureFile"] = source | _mounting(csi, "readOnly")


def _azure_file_handle(source: Fields, volume: Volume) -> str:
    secret = _text(source, "secretName")
    claim = volume.spec.claim_ref
    account = re.search(r"azure-storage-account-(.+)-secret", secret)
    namespace = source.get("secretNamespace") or (claim and claim.namespace)
    if not namespace:
        raise NotConvertible("it has neither a secretNamespace nor a claimRef")
    group = volume.metadata.annotations.get(RESOURCE_GROUP, "")
    share = _text(source, "shareName")
    return f"{group}#{account[1] if account else secret}#{share}#{volume.metadata.name}#{namespace}"


def _store_vsphere(csi: Json, pv: Json) -> None:
    path = _attributes(csi).get("initialvolumefilepath")
    if not path:
        raise NotConvertible("the driver gave no initialvolumefilepath for it")
    pv["spec"]["vsphereVolume"] = {"volumePath": path, **_mounting(csi, "fsType")}


def _by_volume_id(name: str, of: Callable[[InTreeSources], Fields | None]) -> InTreeSource:
    def store(csi: Json, pv: Json) -> None:
        pv["spec"][name] = {"volumeID": csi["volumeHandle"], **_mounting(csi)}

    return InTreeSource(of, store, lambda source, _: _text(source, "volumeID"))


EBS = InTreeSource(lambda spec: spec.aws_elastic_block_store, _store_ebs, _ebs_handle)
GCE = InTreeSource(lambda spec: spec.gce_persistent_disk, _store_gce, _gce_handle)
AZURE_DISK = InTreeSource(lambda spec: spec.azure_disk, _store_azure_disk, _azure_disk_handle)
AZURE_FILE = InTreeSource(lambda spec: spec.azure_file, _store_azure_file, _azure_file_handle)
CINDER = _by_volume_id("cinder", lambda spec: spec.cinder)
VSPHERE = InTreeSource(lambda spec: spec.vsphere_volume, _store_vsphere, lambda source, _: _text(source, "volumePath"))
PORTWORX = _by_volume_id("portworxVolume", lambda spec: spec.portworx_volume)
