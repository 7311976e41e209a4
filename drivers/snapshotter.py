"""The command csi-test-snapshotter: stands in for the snapshot controller and its sidecar, in tests and the demo.

It serves VolumeSnapshots of claims for one driver. It polls, elects no leader, and passes no Secrets.
It installs the three snapshot kinds without a schema, and needs each snapshot to name its class.
"""

import argparse
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.message_factory import GetMessageClass
from kubernetes import client, config
from kubernetes.client.exceptions import ApiException
from urllib3.exceptions import HTTPError

from provisioner.csi import csi_pb2 as csi

from .server import endpoint

log = logging.getLogger(__name__)
Object = dict[str, Any]

GROUP = "snapshot.storage.k8s.io"
_API = (GROUP, "v1")
_SNAPSHOTS, _CONTENTS, _CLASSES = "volumesnapshots", "volumesnapshotcontents", "volumesnapshotclasses"
_KINDS = {"VolumeSnapshot": _SNAPSHOTS, "VolumeSnapshotContent": _CONTENTS, "VolumeSnapshotClass": _CLASSES}
_FINALIZER = "snapshot.storage.kubernetes.io/volumesnapshot-bound-protection"
_CONTENT_FINALIZER = "snapshot.storage.kubernetes.io/volumesnapshotcontent-bound-protection"
_BEING_DELETED = "snapshot.storage.kubernetes.io/volumesnapshot-being-deleted"
_PAUSE_SECONDS = 0.2
_CALL_SECONDS = 30


class _CannotTake(Exception):
    """The message goes into the snapshot's status."""


class Snapshotter:
    def __init__(self, api: client.ApiClient, socket: Path) -> None:
        self._api = api
        self._core = client.CoreV1Api(api)
        self._custom = client.CustomObjectsApi(api)
        self._channel = grpc.insecure_channel(f"unix:{socket}", [("grpc.default_authority", "localhost")])
        self._driver = self._call("Identity", "GetPluginInfo").name

    def define_kinds(self) -> None:
        """With the real names and no schema. A kind that is installed stays as it is."""
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        version = {"name": "v1", "served": True, "storage": True, "schema": schema, "subresources": {"status": {}}}
        approval = {"api-approved.kubernetes.io": "unapproved, a stand-in for tests"}
        for kind, plural in _KINDS.items():
            scope = "Namespaced" if plural == _SNAPSHOTS else "Cluster"
            spec = {"group": GROUP, "scope": scope, "names": {"kind": kind, "plural": plural}, "versions": [version]}
            definition: Any = {"metadata": {"name": f"{plural}.{GROUP}", "annotations": approval}, "spec": spec}
            _unless(409, client.ApiextensionsV1Api(self._api).create_custom_resource_definition, definition)

    def serve_once(self) -> None:
        listing: Any = self._custom.list_cluster_custom_object(*_API, _SNAPSHOTS)
        for snapshot in listing["items"]:
            try:
                if "deletionTimestamp" in snapshot["metadata"]:
                    self._delete(snapshot)
                elif not snapshot.get("status", {}).get("readyToUse"):
                    self._take_or_say_why(snapshot)
            except (ApiException, grpc.RpcError) as error:
                log.warning("VolumeSnapshot %s: %s", snapshot["metadata"]["name"], error)
        listing = self._custom.list_cluster_custom_object(*_API, _CONTENTS)
        for content in listing["items"]:
            meta = content["metadata"]
            try:
                if "deletionTimestamp" in meta and _BEING_DELETED in meta.get("annotations", {}):
                    self._let_go(content)
            except (ApiException, grpc.RpcError) as error:
                log.warning("VolumeSnapshotContent %s: %s", meta["name"], error)

    def _call(self, service: str, method: str, **fields: Any) -> Any:
        described = csi.DESCRIPTOR.services_by_name[service].methods_by_name[method]
        request, reply = GetMessageClass(described.input_type), GetMessageClass(described.output_type)
        path = f"/{described.containing_service.full_name}/{method}"
        call: Any = self._channel.unary_unary(path, request.SerializeToString, reply.FromString)
        return call(request(**fields), timeout=_CALL_SECONDS, wait_for_ready=True)

    def _take_or_say_why(self, snapshot: Object) -> None:
        try:
            status = self._take(snapshot)
        except _CannotTake as error:
            status = {"readyToUse": False, "error": {"message": str(error)}}
        meta = snapshot["metadata"]
        self._custom.patch_namespaced_custom_object_status(
            *_API, meta["namespace"], _SNAPSHOTS, meta["name"], {"status": status}
        )

    def _take(self, snapshot: Object) -> Object:
        """Returns the snapshot's status. CreateSnapshot is repeated until its answer says that it is ready."""
        meta, class_name = snapshot["metadata"], snapshot["spec"].get("volumeSnapshotClassName")
        snapshot_class = class_name and _unless(
            404, self._custom.get_cluster_custom_object, *_API, _CLASSES, class_name
        )
        if not snapshot_class or snapshot_class["driver"] != self._driver:
            raise _CannotTake(f"The snapshot names no VolumeSnapshotClass of {self._driver}.")
        volume = self._source_of(snapshot)
        self._set_finalizer(snapshot, wanted=True)
        request = {"source_volume_id": volume.csi.volume_handle, "parameters": snapshot_class.get("parameters")}
        try:
            taken = self._call("Controller", "CreateSnapshot", name=f"snapshot-{meta['uid']}", **request).snapshot
        except grpc.RpcError as error:
            raise _CannotTake(f"CreateSnapshot failed: {error.details()}") from None
        name = _content_name(snapshot)
        spec = {
            "driver": self._driver,
            "deletionPolicy": snapshot_class["deletionPolicy"],
            "source": {"volumeHandle": volume.csi.volume_handle},
            "sourceVolumeMode": volume.volume_mode,
            "volumeSnapshotRef": {field: meta[field] for field in ("name", "namespace", "uid")},
        }
        content = {
            "apiVersion": f"{GROUP}/v1",
            "kind": "VolumeSnapshotContent",
            "metadata": {"name": name, "finalizers": [_CONTENT_FINALIZER]},
            "spec": spec,
        }
        _unless(409, self._custom.create_cluster_custom_object, *_API, _CONTENTS, content)
        ready = {"readyToUse": taken.ready_to_use}
        status = ready | {"snapshotHandle": taken.snapshot_id, "restoreSize": taken.size_bytes}
        self._custom.patch_cluster_custom_object_status(*_API, _CONTENTS, name, {"status": status})
        return ready | {"boundVolumeSnapshotContentName": name, "restoreSize": str(taken.size_bytes), "error": None}

    def _source_of(self, snapshot: Object) -> Any:
        name, namespace = snapshot["spec"]["source"].get("persistentVolumeClaimName"), snapshot["metadata"]["namespace"]
        claim = name and _unless(404, self._core.read_namespaced_persistent_volume_claim, name, namespace)
        if not claim or claim.status.phase != "Bound":
            raise _CannotTake("The snapshot's source is not a Bound claim.")
        return self._core.read_persistent_volume(claim.spec.volume_name).spec

    def _delete(self, snapshot: Object) -> None:
        """A content with the policy Retain stays, and so does the driver's snapshot."""
        name = _content_name(snapshot)
        content = _unless(404, self._custom.get_cluster_custom_object, *_API, _CONTENTS, name)
        if content:
            change = {"metadata": {"annotations": {_BEING_DELETED: "yes"}}}
            self._custom.patch_cluster_custom_object(*_API, _CONTENTS, name, change)
            if content["spec"]["deletionPolicy"] == "Delete":
                self._custom.delete_cluster_custom_object(*_API, _CONTENTS, name)
        self._set_finalizer(snapshot, wanted=False)

    def _let_go(self, content: Object) -> None:
        handle = content.get("status", {}).get("snapshotHandle")
        if handle and content["spec"]["deletionPolicy"] == "Delete":
            self._call("Controller", "DeleteSnapshot", snapshot_id=handle)
        change = {"metadata": {"finalizers": None}}
        self._custom.patch_cluster_custom_object(*_API, _CONTENTS, content["metadata"]["name"], change)

    def _set_finalizer(self, snapshot: Object, *, wanted: bool) -> None:
        meta = snapshot["metadata"]
        present = meta.get("finalizers", [])
        if (_FINALIZER in present) != wanted:
            finalizers = [*present, _FINALIZER] if wanted else [name for name in present if name != _FINALIZER]
            change = {"metadata": {"resourceVersion": meta["resourceVersion"], "finalizers": finalizers}}
            self._custom.patch_namespaced_custom_object(*_API, meta["namespace"], _SNAPSHOTS, meta["name"], change)


def _content_name(snapshot: Object) -> str:
    return f"snapcontent-{snapshot['metadata']['uid']}"


def _unless(status: int, request: Callable[..., Any], *arguments: Any) -> Any:
    """The answer, or None if the API server refuses with that status."""
    try:
        return request(*arguments)
    except ApiException as error:
        if error.status != status:
            raise
        return None


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="csi-test-snapshotter", description=__doc__, allow_abbrev=False)
    parser.add_argument("--endpoint", required=True, type=endpoint, metavar="unix://PATH", help="the driver's socket")
    parser.add_argument("--kubeconfig", metavar="FILE", help="default: the pod's service account")
    options = parser.parse_args(argv)
    settings = client.Configuration()
    try:
        if options.kubeconfig:
            config.load_kube_config(options.kubeconfig, client_configuration=settings)
        else:
            config.load_incluster_config(settings)
    except config.ConfigException as error:
        parser.error(f"{error} Check --kubeconfig.")
    settings.proxy = None
    snapshotter = Snapshotter(client.ApiClient(settings), options.endpoint)
    snapshotter.define_kinds()
    with suppress(KeyboardInterrupt):
        while True:
            try:
                snapshotter.serve_once()
            except (ApiException, HTTPError) as error:
                log.warning("Cannot list VolumeSnapshots: %s", error)
            time.sleep(_PAUSE_SECONDS)
    return 0
