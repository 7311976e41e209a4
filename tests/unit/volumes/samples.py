"""Claims, classes and requests for the tests of the pure steps."""

import msgspec

from provisioner.devcluster import objects
from provisioner.kube.api.types import Claim, StorageClass
from provisioner.volumes.builder import build_request
from provisioner.volumes.options import RequestOptions

UID = "0f8fad5b-d9cb-469f-a165-70867728950e"
CAPABILITIES = frozenset({"CREATE_DELETE_VOLUME", "CREATE_DELETE_SNAPSHOT", "CLONE_VOLUME", "MODIFY_VOLUME"})


def options(capabilities=CAPABILITIES, **changes):
    return RequestOptions(objects.DRIVER, frozenset(capabilities), **changes)


def claim(name="data", metadata=None, status=None, **spec):
    made = objects.claim(name, "fast", metadata={"uid": UID, **(metadata or {})}, **spec)
    return msgspec.convert(made | {"status": status or {}}, Claim)


def volume_request(parameters=None, given=None, **spec):
    fast = objects.storage_class("fast", parameters=parameters or {}, mountOptions=["noatime"])
    return build_request(claim(**spec), msgspec.convert(fast, StorageClass), given or options())
