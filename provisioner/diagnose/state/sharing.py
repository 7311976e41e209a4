"""Makes a cluster's objects share the parts in which they are equal, such as the labels of one workload's pods.

Of the conditions of a pod or node, only Ready keeps its time, since nothing reads the others'. No other value changes,
and no object may be changed in place afterwards. On a compact dump, this saves over a third of the peak memory of
`explain` and `plan`.
"""

from collections import defaultdict
from functools import lru_cache
from sys import intern
from typing import Any, NamedTuple

from msgspec.msgpack import Encoder
from msgspec.structs import force_setattr

from provisioner.kube.api.types import Condition

# A list has the objects of one workload side by side, so it costs little to forget the parts of earlier ones.
_OBJECTS_REMEMBERED = 5000
_encode = Encoder().encode
_timeless_condition = lru_cache(maxsize=1000)(Condition)


class _Alike(NamedTuple):
    """The fields of an object's metadata, spec or status that many objects have alike."""

    section: str
    texts: tuple[str, ...] = ()
    parts: tuple[str, ...] = ()


_METADATA = _Alike("metadata", ("namespace",), ("labels", "annotations", "finalizers"))
_ALIKE = {
    "Pod": (
        _Alike("metadata", ("namespace", "generate_name"), ("labels", "owner_references")),
        _Alike("spec", ("node_name", "scheduler_name"), ("node_selector", "affinity", "tolerations")),
        _Alike("status", ("phase",), ("container_statuses",)),
    ),
    "PersistentVolumeClaim": (_METADATA, _Alike("spec", parts=("access_modes", "resources"))),
    "PersistentVolume": (_METADATA, _Alike("spec", parts=("access_modes", "capacity", "node_affinity"))),
    "CSINode": (_Alike("metadata", parts=("labels", "annotations")), _Alike("spec", parts=("drivers",))),
    "Event": (_METADATA, _Alike("involved_object", ("api_version", "kind", "namespace"))),
}


class SharedParts:
    def __init__(self) -> None:
        self._count = 0
        # By field, and then by encoding, since a part that holds a dict has no hash.
        self._known: dict[str, dict[bytes, Any]] = defaultdict(dict)

    def share(self, kind: str, obj: Any) -> None:
        self._count += 1
        if self._count % _OBJECTS_REMEMBERED == 0:
            self._known.clear()
        for name, texts, parts in _ALIKE.get(kind, ()):
            section = getattr(obj, name)
            for field in texts:
                force_setattr(section, field, intern(getattr(section, field)))
            for field in parts:
                part = getattr(section, field)
                force_setattr(section, field, self._known[field].setdefault(_encode(part), part))
        if kind in ("Pod", "Node"):
            force_setattr(obj.status, "conditions", tuple(map(_shared_condition, obj.status.conditions)))
        if kind == "Node":
            labels = {intern(key): intern(value) for key, value in obj.metadata.labels.items()}
            force_setattr(obj.metadata, "labels", labels)


def _shared_condition(condition: Condition) -> Condition:
    if condition.type != "Ready":
        return _timeless_condition(condition.type, condition.status, condition.reason, condition.message)
    force_setattr(condition, "type", "Ready")
    force_setattr(condition, "status", intern(condition.status))
    return condition
