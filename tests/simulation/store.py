"""An API server in memory, with the behaviour that the sidecar relies on. test_contract.py holds it to the real one.

Objects are dicts that are never changed once stored, so the history and the watchers can share them.
"""

from collections import defaultdict
from typing import NamedTuple

import msgspec

MAX_ANNOTATION_BYTES = 256 * 1024
_FIRST_STATUS = {"persistentvolumes": {"phase": "Pending"}, "persistentvolumeclaims": {"phase": "Pending"}}
_OWNED_BY_SERVER = ("uid", "creationTimestamp", "deletionTimestamp")


class Refused(Exception):
    def __init__(self, code, message):
        super().__init__(message)
        self.code = code
        self.status = {"kind": "Status", "status": "Failure", "code": code, "message": message}


class Change(NamedTuple):
    version: int
    old: dict | None
    new: dict | None


def copy_of(obj):
    return msgspec.json.decode(msgspec.json.encode(obj))


class Store:
    """`timestamp` gives the time in RFC 3339. Each of `admission` gets (plural, old, new), and may raise Refused."""

    def __init__(self, timestamp):
        self.tables = defaultdict(dict)  # By plural, and then by (namespace, name).
        self.history = defaultdict(list)
        self.watchers = defaultdict(list)
        self.admission = []
        self.unfinished_lists = []  # Of (version, the objects that are left).
        self.version = 1
        self.compacted = 0
        self._timestamp = timestamp

    def find(self, plural, name, namespace=""):
        return self.tables[plural].get((namespace, name))

    def get(self, plural, name, namespace=""):
        found = self.find(plural, name, namespace)
        if found is None:
            raise Refused(404, f'{plural} "{name}" not found')
        return found

    def all(self, plural):
        return list(self.tables[plural].values())

    def create(self, plural, body, namespace="", dry_run=False):
        meta = dict(body["metadata"])
        if "name" not in meta:
            meta["name"] = f"{meta['generateName']}{self.version}"
        if namespace:
            meta["namespace"] = namespace
        meta["uid"] = f"{self.version:08x}-0000-4000-8000-000000000000"
        meta["creationTimestamp"] = self._timestamp()
        new = {**body, "metadata": meta}
        if plural in _FIRST_STATUS:
            new["status"] = _FIRST_STATUS[plural]
        self._admit(plural, None, new)
        if self.find(plural, meta["name"], namespace):
            raise Refused(409, f'{plural} "{meta["name"]}" already exists')
        return new if dry_run else self._commit(plural, None, new)

    def update(self, plural, body, namespace="", dry_run=False):
        if plural == "leases" and not self.find(plural, body["metadata"]["name"], namespace):
            raise Refused(409, "Precondition failed: the Lease with this UID is gone")
        old = self.get(plural, body["metadata"]["name"], namespace)
        _check_preconditions(old, body["metadata"])
        return body if dry_run else self._replace(plural, old, body)

    def patch(self, plural, name, patch, namespace="", strategic=False):
        """A list is a JSON patch, and a dict is a merge patch."""
        old = self.get(plural, name, namespace)
        if isinstance(patch, list):
            new = _json_patched(copy_of(old), patch)
        else:
            new = _merged(old, _with_merged_finalizers(old, patch) if strategic else patch)
        if new["metadata"]["uid"] != old["metadata"]["uid"]:
            raise Refused(422, "metadata.uid: field is immutable")
        _check_preconditions(old, new["metadata"])
        return self._replace(plural, old, new)

    def set_phase(self, plural, name, phase, namespace=""):
        old = self.get(plural, name, namespace)
        return self._commit(plural, old, {**old, "status": {"phase": phase}})

    def delete(self, plural, name, namespace="", preconditions=None):
        old = self.get(plural, name, namespace)
        _check_preconditions(old, preconditions or {})
        if not old["metadata"].get("finalizers"):
            self._commit(plural, old, None)
        elif "deletionTimestamp" not in old["metadata"]:
            self._commit(plural, old, _merged(old, {"metadata": {"deletionTimestamp": self._timestamp()}}))
        return old

    def compact(self):
        """No watch can start from a version before the present one."""
        self.compacted = self.version
        self.history.clear()

    def _replace(self, plural, old, body):
        meta = {key: value for key, value in body["metadata"].items() if value and key not in _OWNED_BY_SERVER}
        meta |= {key: old["metadata"][key] for key in (*_OWNED_BY_SERVER, "resourceVersion") if key in old["metadata"]}
        new = {**body, "metadata": meta}
        if plural in _FIRST_STATUS:
            new["status"] = old["status"]
        if "deletionTimestamp" in meta and set(meta.get("finalizers", ())) - set(old["metadata"]["finalizers"]):
            raise Refused(422, "metadata.finalizers: no new finalizers can be added if the object is being deleted")
        self._admit(plural, old, new)
        if new == old:
            return old
        if "deletionTimestamp" in meta and not meta.get("finalizers"):
            self._commit(plural, old, None)
            return new
        return self._commit(plural, old, new)

    def _admit(self, plural, old, new):
        annotations = new["metadata"].get("annotations", {})
        if sum(len(f"{key}{value}".encode()) for key, value in annotations.items()) > MAX_ANNOTATION_BYTES:
            raise Refused(422, "metadata.annotations: Too long")
        for judge in self.admission:
            judge(plural, old, new)

    def _commit(self, plural, old, new):
        self.version += 1
        meta = (new or old)["metadata"]
        key = meta.get("namespace", ""), meta["name"]
        if new is None:
            del self.tables[plural][key]
        else:
            meta = {name: value for name, value in meta.items() if value}
            new = {**new, "metadata": {**meta, "resourceVersion": str(self.version)}}
            self.tables[plural][key] = new
        change = Change(self.version, old, new)
        self.history[plural].append(change)
        for watcher in list(self.watchers[plural]):
            watcher(change)
        return new


def _check_preconditions(old, wanted):
    for field in ("uid", "resourceVersion"):
        if wanted.get(field) and wanted[field] != old["metadata"][field]:
            raise Refused(409, f"the object has been modified: its {field} differs")


def _merged(old, patch):
    if not isinstance(patch, dict):
        return patch
    new = dict(old) if isinstance(old, dict) else {}
    for key, value in patch.items():
        if value is None:
            new.pop(key, None)
        else:
            new[key] = _merged(new.get(key), value)
    return new


def _with_merged_finalizers(old, patch):
    """Finalizers are the only list that the sidecar patches strategically."""
    meta = dict(patch.get("metadata", {}))
    removed = meta.pop("$deleteFromPrimitiveList/finalizers", ())
    finalizers = dict.fromkeys([*meta.get("finalizers", ()), *old["metadata"].get("finalizers", ())])
    return {**patch, "metadata": {**meta, "finalizers": [name for name in finalizers if name not in removed]}}


def _json_patched(obj, operations):
    for operation in operations:
        *steps, last = (step.replace("~1", "/").replace("~0", "~") for step in operation["path"].split("/")[1:])
        try:
            parent = obj
            for step in steps:
                parent = parent[step]
            key = int(last) if isinstance(parent, list) else last
            value = parent[key]
        except LookupError:
            raise Refused(422, f"the patch cannot be applied at {operation['path']}") from None
        if operation["op"] == "remove":
            del parent[key]
        elif operation["op"] != "test":
            raise NotImplementedError(operation["op"])
        elif value != operation["value"]:
            raise Refused(422, f"the test of {operation['path']} failed")
    return obj
