"""What is wrong with a cluster's classes, volumes, journals and disks."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from provisioner.diagnose.doctor.keys import WELL_KNOWN
from provisioner.diagnose.doctor.reports import DriverReport, Finding
from provisioner.diagnose.scheduler.cluster import Cluster, place_labels, required_of
from provisioner.diagnose.scheduler.forecast import driver_behind, driver_of, plugin_of
from provisioner.diagnose.snapshot.snapshot import Snapshot
from provisioner.diagnose.wording import HOSTNAME, counted, describe_terms, domains
from provisioner.errors import Refusal
from provisioner.kube.api.types import StorageClass, Volume
from provisioner.sidecar.journal import format as journal
from provisioner.topology.allowed import describe_allowed
from provisioner.topology.policy import PRESETS
from provisioner.volumes import builder
from provisioner.volumes.parameters import read_parameters

STUCK_SECONDS = 300
_NAMES_A_NODE = re.compile(r"(node|host)(-?name|-?id)?$", re.IGNORECASE)


def merged(findings: Iterable[Finding]) -> list[Finding]:
    """Objects of which the same is said share one finding."""
    found: dict[tuple[str, str], Finding] = {}
    for finding in findings:
        first = found.setdefault((finding.check, finding.message), finding)
        if first is not finding:
            first.objects += finding.objects
    return list(found.values())


def class_findings(cluster: Cluster, driver: str) -> Iterator[Finding]:
    """For one driver's classes, or with "" for those of none."""
    for name, storage_class in sorted(cluster.snapshot.classes.items()):
        if driver_of(storage_class) != driver:
            continue
        try:
            _check_class(cluster, storage_class)
        except Refusal as refusal:
            cause, _, way_out = str(refusal).partition(". ")
            yield Finding(
                check="class", objects=[f"storageclass/{name}"], message=f"{cause.rstrip('.')}.", way_out=way_out
            )


def _check_class(cluster: Cluster, storage_class: StorageClass) -> None:
    driver, snapshot, sidecar = driver_of(storage_class), cluster.snapshot, cluster.sidecar
    if driver:
        read_parameters(builder.as_csi(storage_class, driver))
    if not snapshot.nodes:
        return
    allowed = cluster.allowed_by(storage_class)
    knows_driver = driver and snapshot.knows("CSINode")
    if not allowed and (storage_class.waits_for_pod or not knows_driver):
        raise _no_node(storage_class)
    if not knows_driver:
        return
    having = cluster.with_driver(driver)
    if not having:
        raise Refusal(f"It matches no node: none has the driver {driver}. Install the driver, or correct its name.")
    # Only the scheduler reads allowedTopologies label for label, and it has no part in an Immediate claim.
    troubles = sidecar.troubles(storage_class)
    if (having & allowed if storage_class.waits_for_pod else having) - troubles.keys():
        return
    if not allowed:
        raise _no_node(storage_class)
    if not having & allowed:
        raise Refusal(f"It matches no node that has the driver {driver}. Run the driver's node plugin on one.")
    raise Refusal(f"It matches no node that the sidecar would accept: {troubles[min(having & allowed)]}")


def _no_node(storage_class: StorageClass) -> Refusal:
    terms = describe_allowed(storage_class.allowed_topologies) or "an empty term"
    return Refusal(f"It allows only {terms}, which matches no node. Correct its allowedTopologies, or add such a node.")


def volume_findings(cluster: Cluster, driver: DriverReport | None, known: Collection[str]) -> Iterator[Finding]:
    """For one driver's PVs, or with None for those of none of the known ones."""
    for name, volume in sorted(cluster.snapshot.volumes.items()):
        if driver_behind(volume) != driver.name if driver else driver_behind(volume) in known:
            continue
        owner = volume.spec.claim_ref
        objects = [f"pv/{name}"]
        if cluster.snapshot.nodes and not cluster.reaching(volume):
            held = f" It is the volume of claim {owner.namespace}/{owner.name}." if owner else ""
            yield _unreachable(cluster, volume, objects, held)
        yield from _vendor_keys(cluster, volume, driver, objects)


def _keys_of(volume: Volume) -> set[str]:
    terms = required.node_selector_terms if (required := required_of(volume)) else ()
    return {expression.key for term in terms for expression in term.match_expressions}


def _names_a_node(cluster: Cluster, key: str) -> bool:
    if key == HOSTNAME or _NAMES_A_NODE.search(key):
        return True
    found = cluster.nodes.domains(key)
    return bool(found) and all(names == {value} for value, names in found.items())


def _unreachable(cluster: Cluster, volume: Volume, objects: list[str], held: str) -> Finding:
    required = required_of(volume)
    if required is None or cluster.by_affinity(volume):
        places = " and ".join(domains(*label) for label in place_labels(volume).items())
        message, way_out = f"It is labelled with {places}, which matches no node.", "Correct its labels, or add a node."
        return Finding(check="volume-unreachable", objects=objects, message=message, way_out=way_out)
    if any(_names_a_node(cluster, key) for key in _keys_of(volume)):
        message = f"It has outlived its node: no node has {describe_terms(required)}.{held}"
        way_out = "Bring the node back. If its data is gone for good, delete the claim and the PV, and its finalizers."
        return Finding(check="volume-outlived-node", objects=objects, message=message, way_out=way_out)
    message = f"It needs {describe_terms(required)}, which matches no node."
    way_out = "Add a node with those labels. If the driver has changed its keys, label the nodes with the old ones too."
    return Finding(check="volume-unreachable", objects=objects, message=message, way_out=way_out)


def _vendor_keys(
    cluster: Cluster, volume: Volume, driver: DriverReport | None, objects: list[str]
) -> Iterator[Finding]:
    """It is a problem where a standard label is known to stand for the key, and else a warning."""
    name = driver_behind(volume)
    mapped = {*PRESETS.get(name, ()), *cluster.sidecar.policy.key_map}
    registered = {key.key for key in driver.keys} if driver else set()
    for key in sorted(_keys_of(volume) & (mapped | registered) - WELL_KNOWN):
        if key in mapped or not _names_a_node(cluster, key):
            yield Finding(
                check="volume-vendor-key",
                severity="problem" if key in mapped else "warning",
                objects=list(objects),
                message=f"The node affinity uses {key}. A node has that label only once the driver runs on it, "
                "so an autoscaler cannot scale a node group from zero for such a volume.",
                way_out="Affinity cannot be edited. Give the autoscaler's node templates that label, or re-create the "
                "PV with its disk: see `csi-provisioner upgrade-volumes`.",
            )


def journal_findings(snapshot: Snapshot) -> Iterator[Finding]:
    journals: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    pages: dict[tuple[object, str], str] = {}
    for (namespace, name), lease in sorted(snapshot.leases.items()):
        labels = lease.metadata.labels
        if journal.JOURNAL_LABEL in labels:
            owner = (namespace, labels.get(journal.DRIVER_LABEL, ""), labels.get(journal.NODE_LABEL, ""))
            journals[owner] |= lease.metadata.annotations
            pages |= {(owner, key): f"lease/{name}" for key in lease.metadata.annotations}
    for journal_of, annotations in journals.items():
        for key, record in journal.read_entries(annotations):
            where = f"the annotation {key} of {pages[journal_of, key]} in namespace {journal_of[0]}"
            if isinstance(record, journal.Unreadable):
                message, way_out = f"A journal entry cannot be read: {record}.", f"Look at {where}."
                yield Finding(check="journal", objects=[pages[journal_of, key]], message=message, way_out=way_out)
            else:
                yield _entry(snapshot, record, pages[journal_of, key], where)


def _entry(snapshot: Snapshot, record: journal.Record, page: str, where: str) -> Finding:
    order, age = record.order, max(snapshot.now - record.created, 0)
    claim = snapshot.claims.get((order.claim.namespace, order.claim.name))
    has_volume = order.name in snapshot.volumes
    gone = snapshot.knows("PersistentVolumeClaim") and (claim is None or claim.metadata.uid != order.claim.uid)
    stuck = age > STUCK_SECONDS or (gone and not has_volume)
    since = counted(int(age // 60), "minute") if age >= 120 else counted(int(age), "second")
    message = (
        f"The journal entry for volume {order.name} of claim {order.claim.namespace}/{order.claim.name} is "
        f"{'stuck' if stuck else 'still open'} after {since}"
        + (", though its PV exists." if has_volume else ": the disk may exist, and has no PV.")
        + (" The claim is gone." if gone else "")
    )
    way_out = f"The sidecar's log says why. To give up, see to the disk by hand and remove {where}."
    return Finding(
        check="journal",
        severity="problem" if stuck else "warning",
        objects=[page],
        message=message,
        way_out=way_out if stuck else "Let it finish before going back to a sidecar without a journal.",
    )


def disk_findings(snapshot: Snapshot, driver: str, disks: Iterable[str]) -> Iterator[Finding]:
    """The disks must have been listed before the PVs were, or a new volume would seem to have no PV."""
    if not snapshot.knows("PersistentVolume"):
        snapshot.note("Disks are not compared with PVs, since the PVs are not known.")
        return
    handles = set()
    for volume in snapshot.volumes.values():
        if driver_behind(volume) != driver:
            continue
        try:
            plugin = plugin_of(volume)
            handles.add(volume.spec.csi.volume_handle if volume.spec.csi else plugin and plugin.handle(volume))
        except Refusal as refusal:
            snapshot.note(f"{refusal} Its disk may be among those listed.")
    spellings = {_comparable(handle) for handle in handles if handle}
    if lost := sorted(disk for disk in set(disks) if _comparable(disk) not in spellings):
        yield Finding(
            check="disk",
            objects=[f"disk/{disk}" for disk in lost],
            message=f"No PV refers to {counted(len(lost), 'disk')} of {driver}.",
            way_out="Such a disk may be in the making, or belong to a machine or another cluster. "
            "Check each before you delete it by hand.",
        )


def _comparable(handle: str) -> str:
    """An in-tree GCE PV names no project, and Azure's resource ids ignore case."""
    if found := re.fullmatch(r"projects/[^/]+/(?:zones|regions)/[^/]+/(disks/[^/]+)", handle):
        return found[1]
    return handle.lower() if handle.lower().startswith("/subscriptions/") else handle
