"""What the alerts, the dashboard and the list of metrics name is really served."""

import re

from csi_provisioner_drivers.mock import Fault
from grpc import StatusCode
from prometheus_client.parser import text_string_to_metric_families

from provisioner.devcluster import objects
from tests.harness import eventually, handed_claim, release, wait_for_volume
from tests.harness.monitoring import ALERTS, PAGE, dashboard_queries, documented_metrics

FROM_PROMETHEUS = {"up", "job", "driver", "pod"}
OPERATORS = {"by", "unless", "or", "and"}


def names_in(query):
    """Its metrics and labels: every word that is not a function, an operator, a string or a duration."""
    bare = re.sub(r'"[^"]*"|\[\w+\]|offset \w+|\w+ by\b|\w+\(', " ", query)
    return set(re.findall(r"[a-z]\w*", bare)) - OPERATORS


def test_every_metric_and_label_that_is_named_is_served_and_every_served_one_is_documented(api, driver, start_sidecar):
    api.create_all([*objects.zonal_nodes("a"), objects.storage_class("fast")])
    for method in ("CreateVolume", "DeleteVolume"):
        driver.config.faults.append(Fault(method, StatusCode.PERMISSION_DENIED, times=1))
    sidecar = start_sidecar(driver, "--leader-election", "--enable-capacity", "--capacity-ownerref-level=-1")
    claim = api.create(handed_claim("data", "fast", "a-1"))
    release(api, claim, wait_for_volume(api, claim))
    eventually(lambda: sidecar.metric("controller_persistentvolume_delete_total"))

    families = list(text_string_to_metric_families(sidecar.http("/metrics")[1]))
    samples = [sample for family in families for sample in family.samples]
    labels_of = {sample.name: set(sample.labels) for sample in samples}
    for query in (*dashboard_queries(), *(rule["expr"] for rule in ALERTS.values())):
        names = names_in(query)
        metrics = names & labels_of.keys()
        assert metrics or "up" in names, query
        assert names <= FROM_PROMETHEUS.union(metrics, *(labels_of[metric] for metric in metrics)), query

    served = {family.name + "_total" * (family.type == "counter") for family in families}
    own = {name for name in served if not name.startswith(("process_", "python_"))}
    assert documented_metrics(PAGE.partition("### The dry run")[0]).keys() == own
    reasons = {sample.labels["reason"] for sample in samples if "reason" in sample.labels}
    assert reasons and [reason for reason in reasons if f"`{reason}`" not in PAGE] == []
