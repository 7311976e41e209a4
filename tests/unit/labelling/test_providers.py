import pytest

from provisioner.errors import Refusal
from provisioner.labelling.providers import Disk, checked_disks

DISK = Disk([{"zone": "a"}], "r")


@pytest.mark.parametrize("answer", [[DISK], (DISK,), iter([DISK]), [Disk(({"zone": "a"},), "r")]])
def test_any_sequence_of_disks_will_do(answer):
    assert checked_disks(answer, "acme") == [DISK]


@pytest.mark.parametrize(
    ("answer", "complaint"),
    [
        (None, "must be a list of Disk, but it is a NoneType"),
        (DISK, "must be a list of Disk, but it is a Disk"),
        ("a", "but it is a str"),
        ([{"zone": "a"}], "holds a dict, not a Disk"),
        ([Disk({"zone": "a"})], "segments must be a list of mappings, but it is a dict"),
        ([Disk(["a"])], "the segment 'a' is not a mapping"),
        ([Disk([{"zone": 1}])], "is not a mapping from str to str"),
        ([Disk([], 5)], "region is a int"),
        ((1 / 0 for _ in "a"), "division by zero"),
    ],
)
def test_an_answer_of_the_wrong_type_is_a_refusal_that_names_the_mistake(answer, complaint):
    with pytest.raises(Refusal, match=f"The provider for acme gave an answer that cannot be used: .*{complaint}"):
        checked_disks(answer, "acme")
