"""Label selectors, and the words for them."""

from collections.abc import Iterable, Mapping

from provisioner.explain.model import Selector
from provisioner.kube.types import Expression, NodeSelector
from provisioner.topology.affinity import expression_holds
from provisioner.topology.segments import BETA_ZONE, REGION, ZONE, some

HOSTNAME = "kubernetes.io/hostname"
_NOUNS = {ZONE: "zone", BETA_ZONE: "zone", REGION: "region", HOSTNAME: "node"}


def matches(selector: Selector | None, labels: Mapping[str, str]) -> bool:
    """A selector that is left out matches nothing, and an empty one everything."""
    return (
        selector is not None
        and selector.match_labels.items() <= labels.items()
        and all(expression_holds(expression, labels) for expression in selector.match_expressions)
    )


def expressions_of(selector: Selector) -> tuple[Expression, ...]:
    return (*(Expression(key, (value,)) for key, value in selector.match_labels.items()), *selector.match_expressions)


def narrowed(
    selector: Selector | None, labels: Mapping[str, str], same: Iterable[str], other: Iterable[str] = ()
) -> Selector | None:
    """With matchLabelKeys and mismatchLabelKeys filled in from a pod's own labels."""
    more = [Expression(key, (labels[key],), "In") for key in same if key in labels]
    more += [Expression(key, (labels[key],), "NotIn") for key in other if key in labels]
    if selector is None or not more:
        return selector
    return Selector(selector.match_labels, tuple(dict.fromkeys((*selector.match_expressions, *more))))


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
