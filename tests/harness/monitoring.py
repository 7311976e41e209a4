"""The alert rules and the dashboard's queries, as deploy/monitoring ships them, and their page of the manual."""

import json
import re

import yaml

from tests.harness.manifests import DEPLOY, ROOT

MONITORING = DEPLOY / "monitoring"
RULE_FILE = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["spec"]
ALERTS = {rule["alert"]: rule for group in RULE_FILE["groups"] for rule in group["rules"]}
PAGE = (ROOT / "docs/monitoring.md").read_text()


def documented_metrics(text):
    """The type and the labels of each metric in the tables of this part of the page."""
    rows = re.findall(r"^\| `(\w+)(?:\{([\w,]+)\})?` \| (Gauge|Counter|Histogram) \|", text, re.MULTILINE)
    return {name: [kind, labels.split(",") if labels else []] for name, labels, kind in rows}


def dashboard_queries():
    """With Grafana's variables filled in."""
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    for variable, value in (("$driver", ".*"), ("$__rate_interval", "1m"), ("$__range", "6h")):
        queries = [query.replace(variable, value) for query in queries]
    return queries
