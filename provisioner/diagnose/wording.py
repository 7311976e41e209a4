"""Words for counts, lists, topology domains and label selectors."""

import shlex
from collections.abc import Iterable, Sequence

from provisioner.kube.api.selectors import Selector, expressions_of
from provisioner.kube.api.types import Expression, NodeSelector
from provisioner.topology.segments import BETA_ZONE, HOSTNAME, REGION, ZONE, short_list

_NOUNS = {ZONE: "zone", BETA_ZONE: "zone", REGION: "region", HOSTNAME: "node"}


def sentence(clause: str) -> str:
    return clause[:1].upper() + clause[1:] + ("" if clause.endswith(".") else ".")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def listed(noun: str, names: Iterable[str], most: int = 3) -> str:
    """`zone a`, or `zones a, b, c and 2 more`."""
    ordered = sorted(set(names))
    return first_of(noun, ordered[:most], len(ordered))


def first_of(noun: str, first: Sequence[str], total: int) -> str:
    """The same as `listed`, for a caller that has only the first names and the number of all."""
    more = f" and {total - len(first)} more" if total > len(first) else ""
    return f"{noun}{'' if total == 1 else 's'} {', '.join(first)}{more}"


def duration(seconds: float) -> str:
    """In the largest unit of which there are at least two."""
    for unit, length in (("day", 86400), ("hour", 3600), ("minute", 60)):
        if seconds >= 2 * length:
            return counted(int(seconds // length), unit)
    return counted(int(seconds), "second")


def kubectl(*words: str, namespace: str = "") -> str:
    """A command to copy. Names come from files too, so each word is quoted for the shell."""
    return f"`{shlex.join(['kubectl', *words, *(['-n', namespace] if namespace else [])])}`"


def domains(key: str, values: Iterable[str]) -> str:
    if key in _NOUNS:
        return listed(_NOUNS[key], values)
    return f"{key}={short_list(sorted(set(values)), 3, '|')}"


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
    return short_list(filter(None, terms), 3, ", or ") or "an empty term, which matches no node"


def _describe(expression: Expression) -> str:
    key, values = expression.key, short_list(expression.values, 4, "|")
    forms = {"In": f"{key}={values}", "NotIn": f"{key}!={values}", "Gt": f"{key}>{values}", "Lt": f"{key}<{values}"}
    return forms.get(expression.operator) or f"{'the' if expression.operator == 'Exists' else 'no'} label {key}"
