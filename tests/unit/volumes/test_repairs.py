import shlex

from provisioner.kube.api.types import Claim, Meta, Volume, VolumeSpec
from provisioner.volumes.repairs import OLD_CONVERSION, REPAIR, move_command, rebind_command, repair_of


def claim(**annotations):
    return Claim(Meta(name="data", namespace="shop", annotations=annotations))


def test_a_claim_and_its_pv_name_the_same_command():
    volume = Volume(Meta(annotations={REPAIR: "rebind"}), VolumeSpec(claim_ref=claim().reference))
    expected = ("rebind", "csi-provisioner rebind pvc/data -n shop --apply")
    assert repair_of(claim(**{REPAIR: "rebind"})) == repair_of(volume) == expected


def test_a_conversion_of_the_earlier_release_is_recognised():
    volume = Volume(Meta(name="spare", annotations={OLD_CONVERSION: '{"stage":"Held"}'}))
    assert repair_of(volume) == ("conversion", "csi-provisioner upgrade-volumes pv/spare --vendor-keys --apply")


def test_the_text_of_a_mark_never_reaches_a_command():
    assert repair_of(claim()) is None
    assert repair_of(claim(**{REPAIR: "rebind pv/theirs"})) is None


def test_names_stay_single_words():
    assert shlex.split(move_command("shop", "a b", "$(x)"))[2:] == ["pvc/a b", "-n", "shop", "--to-zone=$(x)"]
    assert shlex.split(rebind_command("shop", "a", "b;", ("c", "d")))[2:6] == ["pvc/a", "pv/b;", "pvc/c", "pv/d"]
