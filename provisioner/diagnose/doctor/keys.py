"""Each driver's topology keys: what would be translated, and which nodes stand in the way."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from provisioner.diagnose.doctor.reports import DriverReport, Finding, KeyReport, Severity, ValueReport
from provisioner.diagnose.scheduler.cluster import Cluster
from provisioner.errors import Refusal
from provisioner.kube.api.selectors import all_hold, format_selector
from provisioner.topology.autoscalers import WELL_KNOWN, scaling_from_zero
from provisioner.topology.policy import KeyRule
from provisioner.topology.proof import Objection, objection_to
from provisioner.topology.requirement import node_segment
from provisioner.topology.segments import REGION, ZONE, Keys, short_list


def driver_report(cluster: Cluster, driver: str) -> DriverReport:
    having = cluster.with_driver(driver)
    keys = sorted({key for keys in cluster.sidecar.index(driver).key_sets() for key in keys})
    return DriverReport(
        name=driver,
        nodes=len(having),
        nodes_without_driver=sorted(cluster.nodes.all - having) if cluster.state.knows("CSINode") else [],
        keys=[_key_report(cluster, driver, key) for key in keys],
    )


def driver_findings(cluster: Cluster, report: DriverReport) -> Iterator[Finding]:
    for key in report.keys:
        yield from _translation_findings(cluster, report.name, key)
    yield from _mixed_key_sets(cluster, report.name)
    yield from _nodes_without_segment(cluster, report.name)


def _objection(cluster: Cluster, driver: str, rule: KeyRule, value: str) -> Objection | None:
    return objection_to(cluster.sidecar.index(driver), cluster.sidecar.policy, rule, value, cluster.state.now)


def _usable_nodes(cluster: Cluster, driver: str) -> list[str]:
    """The driver's nodes, without those that the node selector shuts out."""
    selector = cluster.sidecar.policy.node_selector
    return sorted(name for name in cluster.with_driver(driver) if all_hold(selector, cluster.nodes.labels[name]))


def _key_report(cluster: Cluster, driver: str, key: str) -> KeyReport:
    rule = cluster.sidecar.policy.rules(driver).get(key)
    node_labels = (cluster.nodes.labels[name] for name in _usable_nodes(cluster, driver))
    counts = Counter(labels[key] for labels in node_labels if key in labels)
    if rule:  # A storage zone may be known from the value map alone.
        counts.update(dict.fromkeys(rule.values, 0))
    return KeyReport(
        key=key,
        label=rule.label if rule else "",
        suggested_label="" if rule else _suggested_label(cluster, driver, key, counts),
        values=[_value_report(cluster, driver, rule, value, counts[value]) for value in sorted(counts)],
    )


def _value_report(cluster: Cluster, driver: str, rule: KeyRule | None, value: str, nodes: int) -> ValueReport:
    if rule is None or not value:
        return ValueReport(value=value, nodes=nodes)
    verdict = _objection(cluster, driver, rule, value)
    if isinstance(verdict, Objection):
        return ValueReport(
            value=value,
            nodes=nodes,
            objection=verdict.reason,
            nodes_in_the_way=sorted(verdict.nodes),
            flag=verdict.flag,
        )
    selector = format_selector([*rule.guard, *cluster.sidecar.policy.node_selector])
    return ValueReport(value=value, nodes=nodes, written_as=list(rule.label_values(value)), node_selector=selector)


def _suggested_label(cluster: Cluster, driver: str, key: str, values: Iterable[str]) -> str:
    """The standard label to which a key map could be proved for all of the key's values, if there is one."""
    policy = cluster.sidecar.policy
    named = [value for value in values if value]
    if not named or not policy.writes_labels or key in WELL_KNOWN or key in policy.key_map:
        return ""
    for label in (ZONE, REGION):
        rule = KeyRule(key, label)
        if not any(_objection(cluster, driver, rule, value) for value in named):
            return label
    return ""


def vendor_key_harm(cluster: Cluster, key: str) -> Severity | None:
    """A PV with a driver's own key works. The key matters only to an autoscaler that may not know it."""
    scaling = scaling_from_zero(key)
    if scaling.blocked:
        return "problem"
    return "warning" if not scaling.certain and cluster.evidence.autoscaler else None


def _translation_findings(cluster: Cluster, driver: str, key: KeyReport) -> Iterator[Finding]:
    """A value that is not translated is a finding only if that does harm, or defeats a map."""
    rule = cluster.sidecar.policy.rules(driver).get(key.key)
    if rule is None:
        return
    severity: Severity | None = "problem" if rule.explicit or rule.values else vendor_key_harm(cluster, key.key)
    if severity is None:
        return
    scaling = scaling_from_zero(key.key)
    for value in (report.value for report in key.values if report.value):
        verdict = _objection(cluster, driver, rule, value)
        if isinstance(verdict, Objection):
            yield Finding(
                check="translation",
                severity=severity,
                objects=[f"node/{name}" for name in sorted(verdict.nodes)],
                message=f"PVs in {key.key}={value} would keep that key, as {verdict.reason}. {scaling.effect}",
                remedy=verdict.remedy,
            )


def _mixed_key_sets(cluster: Cluster, driver: str) -> Iterator[Finding]:
    index = cluster.sidecar.index(driver)
    key_sets = index.key_sets()
    if len(key_sets) > 1:
        others = sorted(name for name in cluster.nodes.all if index.keys_of(name) in key_sets[1:])
        yield Finding(
            check="nodes",
            severity="warning",
            objects=[f"node/{name}" for name in others],
            message=f"The driver {driver} registered other keys here than on most nodes: {short_list(key_sets[0])}.",
            remedy="Finish the upgrade of its node plugin.",
        )


def _nodes_without_segment(cluster: Cluster, driver: str) -> Iterator[Finding]:
    """Nodes that run the driver, but for which no volume can be asked. Those with the same keys share a finding."""
    index = cluster.sidecar.index(driver)
    if not index.key_sets():
        return
    refusals: dict[Keys | None, dict[str, Refusal]] = defaultdict(dict)
    for name in _usable_nodes(cluster, driver):
        try:
            node_segment(index, name)
        except Refusal as refusal:
            refusals[index.keys_of(name)][name] = refusal
    for by_node in refusals.values():
        first = by_node[min(by_node)]
        objects = [f"node/{name}" for name in by_node]
        yield Finding(check="nodes", objects=objects, message=first.cause, remedy=first.remedy)
