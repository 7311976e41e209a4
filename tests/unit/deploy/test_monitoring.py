"""The alert rules and the dashboard's queries, judged by Prometheus' own promtool, and their page of the manual."""

import json
import re
import shutil
import subprocess
import sys

import pytest
import yaml

from provisioner.sidecar.claims.failures import ClaimReason
from provisioner.sidecar.deletion import VolumeReason
from tests.harness.manifests import ROOT, build
from tests.harness.monitoring import ALERTS, PAGE, RULE_FILE, dashboard_queries, documented_metrics

LEADER = 'job="csi-provisioner", driver="disks", pod="leader"'
STANDBY = 'job="csi-provisioner", driver="disks", pod="standby"'
OTHER_DRIVER = 'job="csi-provisioner", driver="files", pod="other"'
# An hour of a healthy cluster, with one sample a minute, in promtool's notation. It has the blips of a roll-out.
HEALTHY = {
    f"up{{{LEADER}}}": "1x20 0 0 1x40",
    f"up{{{STANDBY}}}": "1x20 0x40",
    f"up{{{OTHER_DRIVER}}}": "1x60",
    f"leader_election_master_status{{{LEADER}}}": "1x20 0 0 1x40",
    f"leader_election_master_status{{{STANDBY}}}": "0x60",
    'leader_election_master_status{job="kube-scheduler"}': "0x60",
    f"csi_provisioner_driver_connected{{{LEADER}}}": "1x20 0 0 1x40",
    f'csi_provisioner_claims_waiting_oldest_age_seconds{{{LEADER}, reason="driver_error"}}': "0+60x5 0x55",
    f'csi_provisioner_volumes_waiting_oldest_age_seconds{{{LEADER}, reason="attached"}}': "0+60x10 0x50",
    f"csi_provisioner_journal_unprotected_calls_total{{{LEADER}}}": "0x60",
    f"csi_provisioner_journal_oldest_entry_age_seconds{{{LEADER}}}": "0+60x60",
    f'csi_provisioner_journal_entries{{{LEADER}, state="open"}}': "3x60",
    f'csi_provisioner_journal_entries{{{LEADER}, state="unreadable"}}': "0x60",
    f"csi_provisioner_journal_abandoned_total{{{LEADER}}}": "0x60",
    f"csistoragecapacities_desired_goal{{{LEADER}}}": "4x20 6x40",
    f"csistoragecapacities_desired_current{{{LEADER}}}": "4x25 6x35",
    f"csi_provisioner_volumes_untranslated_total{{{LEADER}}}": "0x60",
}
# The alert, the start of the one healthy series that changes, and its values instead.
TROUBLES = [
    ("Down", "up", "1x20 0x40"),
    ("Down", "up", "1x20 stale"),
    ("NoLeader", "leader_election_master_status", "1x20 0x40"),
    ("DriverDisconnected", "csi_provisioner_driver_connected", "1x20 0x40"),
    ("ClaimsStuck", "csi_provisioner_claims_waiting", "0+60x60"),
    ("VolumesNotDeleted", "csi_provisioner_volumes_waiting", "0+60x60"),
    ("CallsUnprotected", "csi_provisioner_journal_unprotected", "0x40 1x20"),
    ("JournalEntryStuck", "csi_provisioner_journal_oldest", "7000+60x60"),
    ("JournalUnreadable", f'csi_provisioner_journal_entries{{{LEADER}, state="unreadable"', "1x60"),
    ("DiskAbandoned", "csi_provisioner_journal_abandoned", "0x20 1x40"),
    ("CapacityMissing", "csistoragecapacities_desired_current", "4x60"),
    ("VolumesUntranslated", "csi_provisioner_volumes_untranslated", "0x20 1x40"),
]
# For a process of its own, since other tests add metrics to the registry of this one.
PRINT_DECLARED_METRICS = """
import json
from prometheus_client import REGISTRY, Counter, Gauge, Histogram
import provisioner.sidecar.run, provisioner.sidecar.dry_run.watching

provisioner.metrics.CallMetrics("driver", migrates=False)
print(json.dumps({
    metric._name + "_total" * isinstance(metric, Counter): [type(metric).__name__, metric._labelnames]
    for metric in REGISTRY._collector_to_names
    if isinstance(metric, (Counter, Gauge, Histogram))
}))
"""


@pytest.fixture
def promtool(tmp_path):
    """It is taken from PATH, because conda-forge's build of Prometheus leaves it out."""
    if not shutil.which("promtool"):
        pytest.skip("promtool is not on PATH. It comes with Prometheus, as in `apt install prometheus`.")

    def run(*command, **files):
        for name, content in files.items():
            (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(content))
        done = subprocess.run(["promtool", *command], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr

    return run


def scenario(series, firing, minutes=(59,), interval="1m"):
    """Exactly these alerts fire, each given by its labels."""
    expected = [{"labels": labels, "value": 1} for labels in firing]
    query = 'count by (alertname, driver) (ALERTS{alertstate="firing"})'
    return {
        "interval": interval,
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [{"expr": query, "eval_time": f"{at}m", "exp_samples": expected} for at in minutes],
    }


def test_each_alert_fires_for_its_own_trouble_and_none_for_a_healthy_cluster(promtool):
    assert {f"CSIProvisioner{alert}" for alert, _, _ in TROUBLES} == ALERTS.keys()
    scenarios = [scenario(HEALTHY, [], minutes=range(60)), scenario({}, ['{alertname="CSIProvisionerDown"}'])]
    for alert, start, values in TROUBLES:
        changed = next(name for name in HEALTHY if name.startswith(start))
        labels = f'{{alertname="CSIProvisioner{alert}", driver="disks"}}'
        scenarios.append(scenario(HEALTHY | {changed: values}, [labels]))
    tests = {"rule_files": ["rules.yaml"], "evaluation_interval": "1m", "tests": scenarios}
    promtool("test", "rules", "tests.yaml", rules=RULE_FILE, tests=tests)


@pytest.mark.parametrize(
    ("alert", "counter"),
    [
        ("CallsUnprotected", "journal_unprotected_calls"),
        ("DiskAbandoned", "journal_abandoned"),
        ("VolumesUntranslated", "volumes_untranslated"),
    ],
)
def test_what_was_counted_before_the_first_scrape_fires_for_a_while(promtool, alert, counter):
    def series(counts, start_times):
        return {
            f"up{{{LEADER}}}": "1x80",
            f"csi_provisioner_{counter}_total{{{LEADER}}}": counts,
            f"process_start_time_seconds{{{LEADER}}}": start_times,
        }

    new_pod = series("_x40 1x40", "_x40 24000x40")
    short_lived_pod = series("_x40 1 stale", "_x40 24000 stale")
    restarted_container = series("1x80", "0x39 24000x40")
    firing = [f'{{alertname="CSIProvisioner{alert}", driver="disks"}}']
    scenarios = []
    for case in (new_pod, short_lived_pod, restarted_container):
        scenarios.append(scenario(case, firing, minutes=[410], interval="10m"))
        scenarios.append(scenario(case, [], minutes=[390, 790], interval="10m"))
    tests = {"rule_files": ["rules.yaml"], "evaluation_interval": "10m", "tests": scenarios}
    promtool("test", "rules", "tests.yaml", rules=RULE_FILE, tests=tests)


def test_the_dashboards_queries_are_valid(promtool):
    rules = [{"record": f"panel:query{number}", "expr": query} for number, query in enumerate(dashboard_queries())]
    assert rules
    promtool("check", "rules", "rules.yaml", rules={"groups": [{"name": "dashboard", "rules": rules}]})


def test_each_alert_links_to_its_own_section_of_the_manual():
    sections = re.findall(r"^### (\w+)$", PAGE, re.MULTILINE)
    assert sections == list(ALERTS)
    for name, rule in ALERTS.items():
        assert rule["annotations"]["runbook_url"] == f"docs/monitoring.md#{name.lower()}"


def test_the_manual_has_every_declared_metric_with_its_type_and_labels():
    declared = subprocess.check_output([sys.executable, "-c", PRINT_DECLARED_METRICS], cwd=ROOT)
    assert documented_metrics(PAGE) == json.loads(declared)


@pytest.mark.parametrize(("alert", "reasons"), [("ClaimsStuck", ClaimReason), ("VolumesNotDeleted", VolumeReason)])
def test_an_alerts_section_explains_each_of_its_reasons(alert, reasons):
    section = PAGE.partition(f"### CSIProvisioner{alert}\n")[2].partition("\n#")[0]
    rows = section.partition("|---|---|")[2]
    assert re.findall(r"^\| `(\w+)` \|", rows, re.MULTILINE) == list(reasons)


def test_the_pod_monitor_scrapes_the_shipped_sidecar_under_the_job_that_the_queries_select():
    [monitor] = [obj["spec"] for obj in build("monitoring") if obj["kind"] == "PodMonitor"]
    [pod] = [obj["spec"]["template"] for obj in build("base") if obj["kind"] == "Deployment"]
    [endpoint] = monitor["podMetricsEndpoints"]
    assert monitor["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    assert endpoint["port"] in [port["name"] for port in pod["spec"]["containers"][0]["ports"]]
    labels = {relabeling["targetLabel"]: relabeling["replacement"] for relabeling in endpoint["relabelings"]}
    assert labels.keys() == {"job", "driver"}
    for query in (*dashboard_queries(), *(rule["expr"] for rule in ALERTS.values())):
        assert set(re.findall(r'job="(.*?)"', query)) == {labels["job"]}
