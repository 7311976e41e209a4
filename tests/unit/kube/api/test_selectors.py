import msgspec
import pytest

from provisioner.kube.api.selectors import (
    all_hold,
    format_selector,
    node_selector_json,
    parse_selector,
    selects,
    volume_admits,
)
from provisioner.kube.api.types import Expression, NodeSelector, SelectorTerm

NAMED = (Expression("metadata.name", ("other",)),)
IN_A = (Expression("zone", ("a",)),)


@pytest.mark.parametrize(
    ("text", "holds"),
    [
        ("", True),
        ("zone=a, cores>4", True),
        ("zone == a,cores<4", False),
        ("zone!=a", False),
        ("pool!=gpu", True),
        ("zone in (a, b),pool notin(gpu),!pool,cores", True),
        ("zone notin (b,a)", False),
        ("example.com/edge=", True),
        ("! zone", False),
        ("rack>1", False),
    ],
)
def test_a_selector_is_read_as_kubectl_reads_it(text, holds):
    expressions = parse_selector(text)
    assert all_hold(expressions, {"zone": "a", "cores": "8", "rack": "1_0", "example.com/edge": ""}) == holds
    assert parse_selector(format_selector(expressions)) == expressions


@pytest.mark.parametrize(
    "text", ["a,", "a in (b", "a in b", "a=b c", "a/b/c", "a=-", "a>b", "!a=b", "=a", "a NotIn (b)"]
)
def test_a_malformed_selector_is_refused(text):
    with pytest.raises(ValueError, match=r"is none of|not a valid|whole number"):
        parse_selector(text)


@pytest.mark.parametrize(
    ("term", "for_a_volume"),
    [
        (SelectorTerm((), NAMED), {"a", "b"}),
        (SelectorTerm(IN_A, NAMED), {"a"}),
        (SelectorTerm(), set()),
    ],
)
def test_match_fields_count_for_a_pod_but_not_for_a_volume(term, for_a_volume):
    required = NodeSelector((term,))
    assert {zone for zone in "ab" if volume_admits(required, {"zone": zone})} == for_a_volume
    assert not selects(required, {"zone": "a"}, "this")


def test_a_node_selector_is_written_with_its_operators_and_without_empty_lists():
    required = NodeSelector((SelectorTerm(parse_selector("zone=a,!metal")),))
    written = node_selector_json(required)
    expressions = [{"key": "zone", "operator": "In", "values": ["a"]}, {"key": "metal", "operator": "DoesNotExist"}]
    assert written == {"nodeSelectorTerms": [{"matchExpressions": expressions}]}
    assert msgspec.convert(written, NodeSelector) == required
