from pathlib import Path

import yaml

from provisioner.cli.sidecar import flags
from provisioner.sidecar import permissions

DEPLOY = Path(__file__).parents[3] / "deploy"


def needed(*arguments):
    return {
        ("Role" if need.namespace else "ClusterRole", need.resource.qualified, verb)
        for need in permissions.needs(flags.parse(list(arguments)), "own", "own", in_deployment=True)
        for verb in need.verbs
    }


def granted(kind, rules):
    return {
        (kind, f"{resource}.{group}".rstrip("."), verb)
        for rule in rules
        for group in rule["apiGroups"]
        for resource in rule["resources"]
        for verb in rule["verbs"]
    }


def test_the_base_grants_what_the_sidecar_needs_and_no_more():
    documents = yaml.safe_load_all((DEPLOY / "base/rbac.yaml").read_text())
    in_base = set().union(*(granted(role["kind"], role.get("rules", ())) for role in documents))
    assert in_base == needed("--leader-election") | needed("--node-deployment")


def test_the_capacity_component_adds_what_that_flag_needs_and_no_more():
    [patch] = yaml.safe_load((DEPLOY / "components/capacity/kustomization.yaml").read_text())["patches"]
    added = granted(patch["target"]["kind"], [step["value"] for step in yaml.safe_load(patch["patch"])])
    assert added == needed("--enable-capacity", "--capacity-ownerref-level=2") - needed()
