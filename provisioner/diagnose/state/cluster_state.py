"""The objects of a cluster at one moment, wherever they were read, and what could not be read."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace

from provisioner.diagnose.state.kinds import KINDS
from provisioner.kube.api import pods, storage, types
from provisioner.kube.api.names import is_dns_label

Key = tuple[str, str]  # Namespace and name.
_DEFAULT_CLASS = ("storageclass.kubernetes.io/is-default-class", "storageclass.beta.kubernetes.io/is-default-class")
_HOOKS = {"helm.sh/hook", "argocd.argoproj.io/hook"}


def key_of(obj: Any) -> Key:
    return obj.metadata.namespace, obj.metadata.name


class ServerAnswer(NamedTuple):
    """To a dry run. The last two verdicts say nothing of the object: we may not ask, or the server could not answer."""

    verdict: Literal["accepted", "refused", "forbidden", "failed"]
    message: str = ""


class Manifest(NamedTuple):
    """An object that somebody means to apply. A kind that we do not use has no `obj`."""

    kind: str
    obj: Any
    document: dict[str, Any]  # All of its fields, as kubectl would send them.
    existing: Any = None  # The cluster's object of that name.
    stored: dict[str, Any] | None = None  # All fields of that one, if they were kept.
    answer: ServerAnswer | None = None
    made_by: str = ""  # For an object that is not in the files: the one whose controller would make it.

    @property
    def name(self) -> str:
        """Empty if the server is to generate it."""
        return self._own("name")

    @property
    def namespace(self) -> str:
        if self.obj:
            return str(self.obj.metadata.namespace) if KINDS[self.kind].namespaced else ""
        return self._own("namespace")

    @property
    def is_hook(self) -> bool:
        """Helm and Argo CD delete a hook before they create it again, and so never update one."""
        annotations = self.document["metadata"].get("annotations")
        return isinstance(annotations, dict) and not _HOOKS.isdisjoint(annotations)

    def _own(self, field: str) -> str:
        return str(self.document["metadata"].get(field) or "")


class ClusterState:
    """Objects of the cluster's scope go by their name, and the others by their Key."""

    def __init__(self, now: float, namespace: str = "default") -> None:
        self.now = now
        self.namespace = namespace
        self.live = False
        self.tables: dict[str, dict[Any, Any]] = {kind: {} for kind in KINDS}
        self.from_files: dict[tuple[str, Any], None] = {}  # Kinds and keys, in the files' order.
        self.manifests: list[Manifest] = []  # Filled only for `plan`.
        self.unread: set[str] = set()  # Kinds of which an object may exist though it is not here.
        self.listed: set[str] = set()  # Kinds of which the files hold a list, which may be empty.
        self.listed_in_own_namespace: set[str] = set()  # Those of the unread kinds that are whole in `namespace`.
        self._namespaces_in_files: set[str] = set()
        self.skipped: set[str] = set()  # The files' kinds that we do not use.
        self.notes: list[str] = []
        self.has_gaps = False  # Whether something that could change the answer was not checked.

        self.nodes: dict[str, types.NodeWithStatus] = self.tables["Node"]
        self.csi_nodes: dict[str, types.CSINode] = self.tables["CSINode"]
        self.namespaces: dict[str, types.Object] = self.tables["Namespace"]
        self.pods: dict[Key, pods.Pod] = self.tables["Pod"]
        self.claims: dict[Key, types.Claim] = self.tables["PersistentVolumeClaim"]
        self.volumes: dict[str, types.Volume] = self.tables["PersistentVolume"]
        self.classes: dict[str, types.StorageClass] = self.tables["StorageClass"]
        self.attribute_classes: dict[str, storage.AttributesClass] = self.tables["VolumeAttributesClass"]
        self.drivers: dict[str, storage.CSIDriver] = self.tables["CSIDriver"]
        self.capacities: dict[Key, storage.Capacity] = self.tables["CSIStorageCapacity"]
        self.events: dict[Key, types.Event] = self.tables["Event"]
        self.leases: dict[Key, types.Lease] = self.tables["Lease"]
        self.attachments: dict[str, types.Attachment] = self.tables["VolumeAttachment"]

    def add(self, kind: str, objects: Iterable[Any]) -> None:
        """Objects as the API server holds them."""
        table, namespaced = self.tables[kind], KINDS[kind].namespaced
        for obj in objects:
            table[key_of(obj) if namespaced else obj.metadata.name] = obj

    def apply(self, kind: str, obj: Any) -> tuple[Any, Any]:
        """An object from a file. As with `kubectl apply`, it leaves a binding that exists as it is.

        Returns the object, with its namespace filled in, and the one that had its name before.
        """
        key: Key | str = obj.metadata.name
        if KINDS[kind].namespaced:
            if not obj.metadata.namespace:
                obj = replace(obj, metadata=replace(obj.metadata, namespace=self.namespace))
            key = key_of(obj)
            if key[0] not in self._namespaces_in_files:
                self._add_namespace(key[0])
        table = self.tables[kind]
        former = table.get(key)
        if former is None or not _keeps_binding(former, obj):
            table[key] = obj
        self.from_files[kind, key] = None
        return obj, former

    def _add_namespace(self, name: str) -> None:
        self._namespaces_in_files.add(name)
        if not is_dns_label(name):
            invalid = f"the namespace {name[:100]!r}, which is not a valid name"
            self.note(f"The files name {invalid}. The API server would refuse the objects in it.")

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def note_gap(self, text: str) -> None:
        """A note that also withholds the tick from a prediction."""
        self.has_gaps = True
        self.note(text)

    def knows(self, kind: str, namespace: str = "") -> bool:
        """Whether an object that is not here does not exist.

        Files say nothing about a kind of which they hold neither an object nor a list, and nothing about a namespace
        in which they hold no object.
        """
        if kind in self.unread:
            return namespace == self.namespace and kind in self.listed_in_own_namespace
        if self.live:
            return True
        has_kind = kind in self.listed or bool(self.tables[kind])
        return has_kind and (not namespace or namespace in self._namespaces_in_files)

    def note_lack(self, kind: str, consequence: str) -> None:
        """Withholds the tick because `knows` said no, and says how to get the kind. `consequence` follows "so"."""
        resource, _, namespaced = KINDS[kind]
        if self.live:
            self.note_gap(f"Not every {kind} can be read, so {consequence}.")
            return
        command = f"kubectl get {resource.qualified}{' -A' if namespaced else ''} -o json"
        extent = "do not hold every" if self.tables[kind] else "hold no"
        self.note_gap(f"The files {extent} {kind}, so {consequence}. Add the output of `{command}` with -f.")

    def absent(self, kind: str) -> str:
        """The words for an object that is not here."""
        if not self.live:
            return "is not in the files"
        return "cannot be read" if kind in self.unread else "does not exist"

    def pods_with_claims(self) -> Iterator[pods.Pod]:
        """Most pods have none, and this is the quickest way past them."""
        for pod in self.pods.values():
            for volume in pod.spec.volumes:
                if volume.persistent_volume_claim or volume.ephemeral:
                    yield pod
                    break

    def is_terminating(self, namespace: str) -> bool:
        found = self.namespaces.get(namespace)
        return bool(found and found.metadata.deletion_timestamp)

    def namespace_labels(self, name: str) -> dict[str, str]:
        found = self.namespaces.get(name)
        return {**(found.metadata.labels if found else {}), "kubernetes.io/metadata.name": name}

    def class_name_of(self, claim: types.Claim) -> str:
        """A claim that names no class, not even the empty one, gets the newest default class."""
        if claim.spec.storage_class_name is not None or claim.class_name or claim.spec.volume_name:
            return claim.class_name
        defaults = [found.metadata for found in self.classes.values() if _is_default(found)]
        newest = min(defaults, key=lambda meta: (-(meta.created_at or self.now), meta.name), default=None)
        return newest.name if newest else ""


def _is_default(storage_class: types.StorageClass) -> bool:
    return any(storage_class.metadata.annotations.get(key) == "true" for key in _DEFAULT_CLASS)


def _keeps_binding(former: Any, later: Any) -> bool:
    is_manifest_of_stored = bool(former.metadata.uid) and not later.metadata.uid
    return _is_bound(former) and (is_manifest_of_stored or not _is_bound(later))


def _is_bound(obj: object) -> bool:
    match obj:
        case pods.Pod():
            return bool(obj.spec.node_name)
        case types.Claim():
            return bool(obj.spec.volume_name or obj.selected_node)
        case types.Volume():
            return obj.spec.claim_ref is not None
    return False
