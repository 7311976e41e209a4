"""Keeps of a dump only what some command reads, since most of a dump may be Events and kinds that we do not use."""

from collections.abc import Iterable

from provisioner.diagnose.state.sharing import SharedParts
from provisioner.diagnose.state.trees import Finding, Found
from provisioner.kube.api.types import Event

RESIZE_ASKED = "ExternalExpanding"  # The reason of the one Normal event that is read.


def thinned(findings: Iterable[Finding]) -> list[Finding]:
    """One stored object stands for a kind that we do not use.

    Of the events that nothing reads, each namespace keeps its newest. It shows that the dump has that namespace and
    its events, and how old the dump is.
    """
    kept: list[Finding] = []
    unused_kinds: dict[str, Found] = {}
    newest_events: dict[str, Found] = {}
    shared = SharedParts()
    for finding in findings:
        if not (isinstance(finding, Found) and finding.is_stored):
            kept.append(finding)
        elif finding.obj is None:
            unused_kinds[finding.kind] = finding
        elif finding.kind == "Event" and not _is_read(finding.obj):
            namespace = finding.obj.metadata.namespace
            if finding.obj.last_seen > newest_events.setdefault(namespace, finding).obj.last_seen:
                newest_events[namespace] = finding
        else:
            shared.share(finding.kind, finding.obj)
            kept.append(finding)
    return [*kept, *unused_kinds.values(), *newest_events.values()]


def _is_read(event: Event) -> bool:
    return event.type == "Warning" or event.reason == RESIZE_ASKED
