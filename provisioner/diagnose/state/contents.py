"""Collects what the files hold, and what they turn out to lack, and lays that over a cluster's state."""

from collections.abc import Collection, Sequence
from typing import Any

from provisioner.diagnose.state import bundles
from provisioner.diagnose.state.cluster_state import ClusterState, Key, Manifest, key_of
from provisioner.diagnose.state.documents import objects_in
from provisioner.diagnose.state.files import STANDARD_INPUT, File, files_named
from provisioner.diagnose.state.kinds import KINDS
from provisioner.diagnose.state.trees import NO_KIND, Finding, Found, Listed, Unreadable, document_of
from provisioner.errors import UsageError
from provisioner.textfiles import FileError

_MOST_FAULTS_SHOWN = 3


class Contents:
    """With `compared`, manifests are kept whole, and so is what they would change of those kinds."""

    def __init__(self, names: Sequence[str], compared: Collection[str] = ()) -> None:
        self._compared = compared
        self._stored: list[tuple[str, Any]] = []
        self._sources: dict[tuple[str, Key], Found] = {}
        self._manifests: list[Found] = []
        self._listed: set[str] = set()
        self._partial: set[str] = set()
        self._skipped: set[str] = set()
        self._faults: list[str] = []
        self._empty_manifests: list[str] = []
        self._broken_manifests: dict[str, UsageError] = {}
        bundle_roots = set()
        for file in files_named(names):
            bundle_roots.add(bundles.root_of_bundle(file.name))
            self._read(file)
            del file  # Or its content would stay in memory while the next is read.
        self._refuse_broken_manifests(tuple(root for root in bundle_roots if root is not None))
        self._refuse_nothing(names)

    def has(self, kind: str) -> bool:
        stored = (other for other, _ in self._stored)
        return kind in stored or any(found.kind == kind and found.obj for found in self._manifests)

    def lay_over(self, state: ClusterState) -> None:
        """What a cluster stored goes first, so that the order of the files does not matter."""
        state.listed |= self._listed
        state.skipped |= self._skipped
        if state.live:
            # A file that was saved from a cluster and then edited is a manifest, although it has a UID.
            self._manifests += self._sources.values()
            self._stored = [(kind, obj) for kind, obj in self._stored if (kind, key_of(obj)) not in self._sources]
        else:
            state.unread |= self._partial
        for kind, obj in self._stored:
            state.apply(kind, obj)
        for found in self._manifests:
            obj, existing = state.apply(found.kind, found.obj) if found.obj else (None, None)
            if self._compared:
                state.manifests.append(self._manifest(found, obj, existing, state.live))
        for fault in self._faults[:_MOST_FAULTS_SHOWN]:
            state.note_gap(fault)
        if more := len(self._faults[_MOST_FAULTS_SHOWN:]):
            state.note_gap(f"So are {more:,} more files or objects that cannot be read.")

    def _manifest(self, found: Found, obj: Any, existing: Any, is_live: bool) -> Manifest:
        if not (existing and existing.metadata.uid):
            return Manifest(found.kind, obj, document_of(found.source))
        stored = None if is_live else self._sources.get((found.kind, key_of(obj)))
        return Manifest(found.kind, obj, document_of(found.source), existing, stored and document_of(stored.source))

    def _read(self, file: File) -> None:
        findings = self._in_named_file(file) if file.is_named else self._in_inner_file(file)
        for finding in findings:
            match finding:
                case Found():
                    self._add(finding)
                case Listed(kind):
                    self._listed.add(kind)
                case Unreadable(kind, cause):
                    self._partial.add(kind)
                    self._faults.append(f"An object in {file.name} is left out. {cause}.")
        if not findings and not file.name.lower().endswith(".json") and bundles.is_blank(file.content):
            self._empty_manifests.append(file.name)

    def _in_named_file(self, file: File) -> list[Finding]:
        kind = bundles.kind_by_place(file.name)
        try:
            findings = objects_in(file.content, kind if kind and bundles.is_dump(file.content) else "", self._compared)
        except FileError as error:
            raise _refusal(file, error) from None
        if file.name == STANDARD_INPUT and not findings:
            raise UsageError("There is no Kubernetes object in standard input. Check the command before the |.")
        return findings

    def _in_inner_file(self, file: File) -> list[Finding]:
        """A broken manifest is an error, a broken part of a dump is a gap, and any other file is passed over."""
        content = file.content
        if unlisted := bundles.kind_not_listed(file.name, content):
            self._partial.add(unlisted)
            return []
        if (kinds := bundles.kinds_in_yaml_dump(content)) and kinds.isdisjoint(KINDS):
            self._skipped |= kinds
            return []
        is_dump = bundles.is_dump(content)
        kind = bundles.kind_by_place(file.name) if is_dump else ""
        if kind and bundles.is_sample(file.name, kind):
            self._partial.add(kind)
        try:
            return objects_in(content, kind)
        except FileError as error:
            if bundles.is_manifest(content):
                self._broken_manifests[file.name] = _refusal(file, error)
            lost = KINDS.keys() & ({kind} if kind else bundles.kinds_mentioned(content))
            if is_dump and lost and str(error) != NO_KIND:
                self._partial |= lost
                self._faults.append(f"{file.name} is left out. In line {error.line}, {error}.")
            return []

    def _add(self, found: Found) -> None:
        kind, obj, _, is_stored = found
        if obj is None:
            self._skipped.add(kind)
        if not is_stored:
            self._manifests.append(found)
        elif obj is not None:
            if kind in self._compared and self._is_edited_copy(found):
                self._manifests.append(found)
            else:
                self._stored.append((kind, obj))

    def _is_edited_copy(self, found: Found) -> bool:
        """Whether a stored object came earlier with other content, but with the same resourceVersion."""
        first = self._sources.setdefault((found.kind, key_of(found.obj)), found)
        if first is found or first.obj.metadata.resource_version != found.obj.metadata.resource_version:
            return False
        return _desired(first) != _desired(found)

    def _refuse_broken_manifests(self, bundle_roots: tuple[str, ...]) -> None:
        """What looks like one in a bundle is some program's configuration, often mangled by redaction."""
        for name, refusal in self._broken_manifests.items():
            if not name.startswith(bundle_roots):
                raise refusal

    def _refuse_nothing(self, names: Sequence[str]) -> None:
        if self._compared and self._empty_manifests and not self._manifests:
            raise UsageError(
                f"{self._empty_manifests[0]} is empty, and no other file holds a manifest. Check the command that "
                "wrote it."
            )
        if not (self._stored or self._manifests or self._listed or self._skipped):
            given = ", ".join("standard input" if name == "-" else name for name in names)
            advice = self._faults[0] if self._faults else "Give manifests, `kubectl get -o json`'s output, or a bundle."
            raise UsageError(f"There is no Kubernetes object in {given}. {advice}")


def _desired(found: Found) -> dict[str, Any]:
    fields = document_of(found.source)
    return {name: fields[name] for name in fields.keys() - {"apiVersion", "kind", "metadata", "status"}}


def _refusal(file: File, error: FileError) -> UsageError:
    return UsageError(f"{file.name}, line {error.line}: {error}.")
