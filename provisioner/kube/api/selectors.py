"""Label selectors and node selectors, matched as Kubernetes matches them.

The `kubernetes` package has no such matching.
"""

# msgspec gives each object its own copy of an empty default.
# ruff: noqa: RUF012

import re
from collections.abc import Iterable, Mapping
from typing import Any

from provisioner.kube.api.names import is_label_key, is_label_value
from provisioner.kube.api.types import Expression, NodeSelector, SelectorTerm, Slim

_INTEGER = re.compile(r"[-+]?[0-9]{1,19}")
_COMMA_OUTSIDE_PARENTHESES = re.compile(r",(?![^()]*\))")
_REQUIREMENT = re.compile(
    r"!\s*(?P<absent>\S+)"
    r"|(?P<key>[^\s!=<>()]+)"
    r"(?:\s*(?P<sign>==|!=|=|<|>)\s*(?P<value>\S*)|\s+(?P<word>in|notin)\s*\((?P<values>[^()]*)\))?"
)
_OPERATORS = {"=": "In", "==": "In", "in": "In", "!=": "NotIn", "notin": "NotIn", ">": "Gt", "<": "Lt"}


def check_operators(expressions: tuple[Expression, ...], *more: str) -> None:
    known = ("In", "NotIn", "Exists", "DoesNotExist", *more)
    for expression in expressions:
        if expression.operator not in known:
            raise ValueError(f"the operator {expression.operator[:40]!r} is none of {', '.join(known)}")


class Selector(Slim, frozen=True):
    match_labels: dict[str, str] = {}
    match_expressions: tuple[Expression, ...] = ()

    def __post_init__(self) -> None:
        if self.match_expressions:
            check_operators(self.match_expressions)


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


def expression_holds(expression: Expression, labels: Mapping[str, str]) -> bool:
    value = labels.get(expression.key)
    match expression.operator:
        case "In" | "NotIn":
            return (value in expression.values) == (expression.operator == "In")
        case "Exists" | "DoesNotExist":
            return (value is not None) == (expression.operator == "Exists")
        case "Gt" | "Lt" if value is not None and len(expression.values) == 1:
            bound = expression.values[0]
            if _INTEGER.fullmatch(value) and _INTEGER.fullmatch(bound):
                return int(value) > int(bound) if expression.operator == "Gt" else int(value) < int(bound)
    return False


def all_hold(expressions: Iterable[Expression], labels: Mapping[str, str]) -> bool:
    return all(expression_holds(expression, labels) for expression in expressions)


def term_selects(term: SelectorTerm, labels: Mapping[str, str], node_name: str = "") -> bool:
    """An empty term selects nothing."""
    return (
        bool(term.match_expressions or term.match_fields)
        and all(expression_holds(expression, labels) for expression in term.match_expressions)
        and all(expression_holds(expression, {"metadata.name": node_name}) for expression in term.match_fields)
    )


def selects(selector: NodeSelector | None, labels: Mapping[str, str], node_name: str = "") -> bool:
    """Whether a pod's node affinity admits a node. For a PV's, use `volume_admits`."""
    return selector is None or any(term_selects(term, labels, node_name) for term in selector.node_selector_terms)


def volume_admits(required: NodeSelector | None, labels: Mapping[str, str]) -> bool:
    """Whether a PV's node affinity admits a node, as the scheduler and the kubelet judge it."""
    return selects(without_fields(required), labels)


def without_fields(required: NodeSelector | None) -> NodeSelector | None:
    """A PV's node affinity as it takes effect. None admits every node.

    Kubernetes matches it against a node's labels alone, and passes over matchFields. So a term that has nothing but
    matchFields admits every node.
    """
    if required is None or not any(term.match_fields for term in required.node_selector_terms):
        return required
    terms = required.node_selector_terms
    if any(term.match_fields and not term.match_expressions for term in terms):
        return None
    return NodeSelector(tuple(SelectorTerm(term.match_expressions) for term in terms))


def keys_of(selector: NodeSelector | None) -> set[str]:
    """The labels that a node selector looks at."""
    terms = selector.node_selector_terms if selector else ()
    return {expression.key for term in terms for expression in term.match_expressions}


def node_selector_json(selector: NodeSelector) -> dict[str, Any]:
    """A node selector as the API server takes it."""
    terms = []
    for term in selector.node_selector_terms:
        parts = {"matchExpressions": term.match_expressions, "matchFields": term.match_fields}
        terms.append({name: [expression_json(each) for each in part] for name, part in parts.items() if part})
    return {"nodeSelectorTerms": terms}


def expression_json(expression: Expression) -> dict[str, Any]:
    values = {"values": list(expression.values)} if expression.values else {}
    return {"key": expression.key, "operator": expression.operator, **values}


def parse_selector(text: str) -> tuple[Expression, ...]:
    """Reads a label selector in the syntax of `kubectl get -l`. Raises ValueError."""
    if not text.strip():
        return ()
    return tuple(dict.fromkeys(_parse_requirement(part.strip()) for part in _COMMA_OUTSIDE_PARENTHESES.split(text)))


def _parse_requirement(text: str) -> Expression:
    found = _REQUIREMENT.fullmatch(text)
    if found is None:
        raise ValueError(f"{text[:100]!r} is none of KEY, !KEY, KEY=VALUE, KEY!=VALUE, KEY in (A,B), KEY notin (A,B)")
    key = found["absent"] or found["key"]
    if not is_label_key(key):
        raise ValueError(f"{key[:100]!r} is not a valid label key")
    if not (found["sign"] or found["word"]):
        return Expression(key, (), "DoesNotExist" if found["absent"] else "Exists")
    operator = _OPERATORS[found["sign"] or found["word"]]
    values = [found["value"]] if found["sign"] else [value.strip() for value in found["values"].split(",")]
    for value in values:
        if not is_label_value(value):
            raise ValueError(f"{value[:100]!r} is not a valid label value")
        if operator in ("Gt", "Lt") and not _INTEGER.fullmatch(value):
            raise ValueError(f"{text[:100]!r} compares with something other than a whole number")
    return Expression(key, tuple(dict.fromkeys(values)), operator)


def format_selector(expressions: Iterable[Expression]) -> str:
    """The text that `parse_selector` reads."""
    spellings = {
        "In": "{key} in ({values})",
        "NotIn": "{key} notin ({values})",
        "Exists": "{key}",
        "DoesNotExist": "!{key}",
        "Gt": "{key}>{values}",
        "Lt": "{key}<{values}",
    }
    return ",".join(spellings[each.operator].format(key=each.key, values=",".join(each.values)) for each in expressions)
