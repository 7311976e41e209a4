from provisioner import sharing
from provisioner.kube.api.types import Reference
from provisioner.sharing import shared, with_shared_fields


def test_equal_values_become_one_object_and_those_that_only_look_alike_do_not():
    first = shared({"tier": "gold"})
    assert shared({"tier": "gold"}) is first and shared({"tier": "iron"}) == {"tier": "iron"}
    look_alike = [["a"], ("a",), {"k": ("a",)}, {"k": ["a"]}]
    assert [shared(value) for value in look_alike] == look_alike


def test_two_objects_share_the_fields_that_are_equal():
    one, other = (with_shared_fields(Reference(namespace="".join("apps"), name=name)) for name in ("one", "other"))
    assert one.namespace is other.namespace and (one.name, other.name) == ("one", "other")


def test_neither_large_values_nor_too_many_are_kept():
    large = shared(["x" * sharing.LARGEST_BYTES])
    assert shared(list(large)) is not large
    old = shared(["old"])
    for number in range(sharing.MOST_VALUES):
        shared(["filler", number])
    assert shared(["old"]) is not old
