"""Label selectors and node selectors, matched as Kubernetes matches them."""

# msgspec gives each object its own copy of an empty default.
# ruff: noqa: RUF012

from collections.abc import Iterable, Mapping

from provisioner.kube.api.types import Expression, NodeSelector, SelectorTerm, Slim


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
            try:
                difference = int(value) - int(expression.values[0])
            except ValueError:
                return False
            return difference > 0 if expression.operator == "Gt" else difference < 0
    return False


def term_selects(term: SelectorTerm, labels: Mapping[str, str], node_name: str = "") -> bool:
    """An empty term selects nothing."""
    return (
        bool(term.match_expressions or term.match_fields)
        and all(expression_holds(expression, labels) for expression in term.match_expressions)
        and all(expression_holds(expression, {"metadata.name": node_name}) for expression in term.match_fields)
    )


def selects(selector: NodeSelector | None, labels: Mapping[str, str], node_name: str = "") -> bool:
    """Whether any stored node selector, with any operators, admits a node."""
    return selector is None or any(term_selects(term, labels, node_name) for term in selector.node_selector_terms)
