"""The table in docs/SECURITY.md says exactly what the roles in deploy/ allow."""

import re
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[3]
DEPLOY = ROOT / "deploy"
SCOPES = {"ClusterRole": "Cluster", "Role": "Namespace"}


def documents():
    for file in DEPLOY.rglob("*.yaml"):
        for document in yaml.safe_load_all(file.read_text()):
            if isinstance(document, dict):
                yield file.parent.relative_to(DEPLOY).as_posix(), document


def rules_of(document):
    """Those of a role, or those that a kustomization adds to one, each with the kind of that role."""
    if document.get("kind") in SCOPES:
        assert "aggregationRule" not in document
        yield from ((document["kind"], rule) for rule in document["rules"])
    for patch in document.get("patches", ()):
        kind = patch.get("target", {}).get("kind")
        if kind in SCOPES:
            for step in yaml.safe_load(patch["patch"]):
                assert (step["op"], step["path"]) == ("add", "/rules/-")
                yield kind, step["value"]


def granted():
    return {
        (folder, SCOPES[kind], verb, resource, name)
        for folder, document in documents()
        for kind, rule in rules_of(document)
        for verb in rule["verbs"]
        for resource in rule["resources"]
        for name in rule.get("resourceNames", [""])
    }


def documented():
    """A cell has clauses such as: get, list `nodes`, `pods`; get `secrets` named `one`."""
    page = (ROOT / "docs/SECURITY.md").read_text()
    for folder, scope, cell in re.findall(r"^\| `(\S+)` \| (\w+) \| (.*) \|$", page, re.MULTILINE):
        for clause in cell.split("; "):
            grant, _, name = clause.partition(" named ")
            for verb in grant.partition(" `")[0].split(", "):
                for resource in re.findall(r"`(.+?)`", grant):
                    yield folder, scope, verb, resource, name.strip("`")


def test_the_table_has_every_permission_and_no_other():
    assert set(documented()) == granted() != set()


def test_no_manifest_binds_a_role_that_the_table_leaves_out():
    roles = {(each["kind"], each["metadata"]["name"]) for _, each in documents() if each.get("kind") in SCOPES}
    bound = {(each["roleRef"]["kind"], each["roleRef"]["name"]) for _, each in documents() if "roleRef" in each}
    assert bound == roles
