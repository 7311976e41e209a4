import pytest

from provisioner.errors import UsageError
from provisioner.topology.policy import KeyRule, Policy, check_policy
from provisioner.topology.segments import ZONE
from tests.unit.topology.clusters import DRIVER, KEY, RACK


def test_a_preset_has_a_guard_and_the_operators_own_map_has_none():
    rules = Policy(key_map={RACK: "row"}).rules(DRIVER)
    assert {key: (rule.label, rule.explicit) for key, rule in rules.items()} == {
        KEY: (ZONE, False),
        RACK: ("row", True),
    }
    assert Policy(key_map={KEY: "row"}).rules(DRIVER) == {KEY: KeyRule(KEY, "row")}


@pytest.mark.parametrize("policy", [Policy(translate=False), Policy(per_node=True), Policy(key_map={KEY: KEY})])
def test_no_key_is_translated_when_that_is_off_or_one_node_cannot_prove_it(policy):
    assert policy.rules(DRIVER) == {}


def test_a_labels_value_leads_back_only_to_the_values_that_are_mapped_to_it():
    assert KeyRule(KEY, ZONE).driver_values("a") == ["a"]
    mapped = KeyRule(KEY, ZONE, {"1": ("a", "b"), "2": ("b",)})
    assert [mapped.driver_values(value) for value in "abc"] == [["1"], ["1", "2"], []]


def test_a_value_map_needs_a_label_for_its_key_unless_nothing_is_translated():
    check_policy(Policy(value_map={KEY: {}}), DRIVER)
    check_policy(Policy(value_map={RACK: {}}, translate=False), DRIVER)
    with pytest.raises(UsageError, match=RACK):
        check_policy(Policy(value_map={RACK: {}}), DRIVER)
