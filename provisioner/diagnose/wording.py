"""Words for counts, lists, topology domains and label selectors."""

from collections.abc import Iterable

from provisioner.kube.api.selectors import Selector, expressions_of
from provisioner.kube.api.types import Expression, NodeSelector
from provisioner.topology.segments import BETA_ZONE, REGION, ZONE, some

HOSTNAME = "kubernetes.io/hostname"
_NOUNS = {ZONE: "zone", BETA_ZONE: "zone", REGION: "region", HOSTNAME: "node"}


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def listed(noun: str, names: Iterable[str], most: int = 3) -> str:
    """`zone a`, or `zones a, b, c and 2 more`."""
    ordered = sorted(set(names))
    return f"{noun}{'' if len(ordered) == 1 else 's'} {some(ordered, most)}"


def domains(key: str, values: Iterable[str]) -> str:
    if key in _NOUNS:
        return listed(_NOUNS[key], values)
    return f"{key}={some(sorted(set(values)), 3, '|')}"


def noun_for(key: str) -> str:
    return _NOUNS.get(key, key)


def describe_expressions(expressions: Iterable[Expression]) -> str:
    return " and ".join(map(_describe, expressions))


def describe_selector(selector: Selector | None) -> str:
    if selector is None:
        return "a term without labelSelector"
    return describe_expressions(expressions_of(selector)) or "any labels"


def describe_terms(selector: NodeSelector) -> str:
    terms = (describe_expressions(t.match_expressions + t.match_fields) for t in selector.node_selector_terms)
    return some(filter(None, terms), 3, ", or ") or "an empty term, which matches no node"


def _describe(expression: Expression) -> str:
    key, values = expression.key, some(expression.values, 4, "|")
    forms = {"In": f"{key}={values}", "NotIn": f"{key}!={values}", "Gt": f"{key}>{values}", "Lt": f"{key}<{values}"}
    return forms.get(expression.operator) or f"{'the' if expression.operator == 'Exists' else 'no'} label {key}"
