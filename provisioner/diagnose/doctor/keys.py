"""Each driver's topology keys: what would be translated, and which nodes stand in the way."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from provisioner.diagnose.doctor.reports import DriverReport, Finding, KeyReport, ValueReport
from provisioner.diagnose.scheduler.cluster import Cluster
from provisioner.diagnose.scheduler.forecast import driver_of
from provisioner.diagnose.snapshot.snapshot import Snapshot
from provisioner.diagnose.wording import HOSTNAME
from provisioner.errors import Refusal
from provisioner.topology.policy import KeyRule
from provisioner.topology.proof import Objection, prove
from provisioner.topology.requirement import node_segment
from provisioner.topology.segments import BETA_REGION, BETA_ZONE, REGION, ZONE, some

# An autoscaler knows these labels of a node group before it has a node.
WELL_KNOWN = frozenset({ZONE, REGION, BETA_ZONE, BETA_REGION, HOSTNAME, "kubernetes.io/os", "kubernetes.io/arch"})


def known_drivers(snapshot: Snapshot) -> list[str]:
    registered = (entry.name for node in snapshot.csi_nodes.values() for entry in node.spec.drivers or ())
    return sorted({*registered, *snapshot.drivers, *map(driver_of, snapshot.classes.values())} - {""})


def driver_report(cluster: Cluster, driver: str) -> DriverReport:
    having, index = cluster.with_driver(driver), cluster.sidecar.index(driver)
    keys = sorted({key for keys in index.key_sets() for key in keys})
    return DriverReport(
        name=driver,
        nodes=len(having),
        nodes_without_driver=sorted(cluster.nodes.all - having) if cluster.snapshot.knows("CSINode") else [],
        keys=[_key_report(cluster, driver, key) for key in keys],
    )


def _key_report(cluster: Cluster, driver: str, key: str) -> KeyReport:
    index, policy = cluster.sidecar.index(driver), cluster.sidecar.policy
    rule, now = policy.rules(driver).get(key), cluster.snapshot.now
    labels = (cluster.nodes.labels[name] for name in cluster.with_driver(driver))
    counts = Counter(found[key] for found in labels if key in found)
    values = []
    for value in sorted(counts):
        report = ValueReport(value=value, nodes=counts[value])
        if rule and value:
            if isinstance(objection := prove(index, policy, rule, value, now), Objection):
                report.objection, report.nodes_in_the_way = objection.reason, sorted(objection.nodes)
            else:
                report.written_as = list(rule.label_values(value))
        values.append(report)
    suggested = ""
    if policy.translate and not rule and key not in WELL_KNOWN and key not in policy.key_map and any(counts):
        provable = (
            label
            for label in (ZONE, REGION)
            if not any(
                isinstance(prove(index, policy, KeyRule(key, label, True), value, now), Objection)
                for value in counts
                if value
            )
        )
        suggested = next(provable, "")
    return KeyReport(key=key, label=rule.label if rule else "", suggested_label=suggested, values=values)


def driver_findings(cluster: Cluster, report: DriverReport) -> Iterator[Finding]:
    driver, index = report.name, cluster.sidecar.index(report.name)
    for key in report.keys:
        for value in key.values:
            if value.objection:
                yield Finding(
                    check="translation",
                    objects=[f"node/{name}" for name in value.nodes_in_the_way],
                    message=f"PVs in {key.key}={value.value} would keep that key, as {value.objection}.",
                    way_out="Correct those nodes' labels and run the driver on them, or vouch for the key with "
                    "--topology-key-map and --topology-value-map.",
                )
    key_sets = index.key_sets()
    if len(key_sets) > 1:
        others = sorted(name for name in cluster.nodes.all if index.keys_of(name) in key_sets[1:])
        yield Finding(
            check="nodes",
            severity="warning",
            objects=[f"node/{name}" for name in others],
            message=f"The driver {driver} registered other keys here than on most nodes: {some(key_sets[0])}.",
            way_out="Finish the upgrade of its node plugin.",
        )
    broken: dict[object, list[tuple[str, str]]] = defaultdict(list)
    for name in sorted(cluster.with_driver(driver)) if key_sets else ():
        try:
            node_segment(index, name)
        except Refusal as refusal:
            broken[index.keys_of(name)].append((name, str(refusal)))
    for alike in broken.values():
        cause, _, way_out = alike[0][1].partition(". ")
        yield Finding(
            check="nodes", objects=[f"node/{name}" for name, _ in alike], message=f"{cause}.", way_out=way_out
        )
