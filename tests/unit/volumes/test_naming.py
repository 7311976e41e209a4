import random
import uuid

import pytest

from provisioner.errors import UsageError
from provisioner.kube.api.names import is_dns_label
from provisioner.kube.api.types import Reference
from provisioner.volumes.naming import Naming
from tests.unit.volumes.samples import UID


@pytest.mark.parametrize(
    ("naming", "name"),
    [
        (Naming(), f"pvc-{UID}"),
        (Naming("disk", 10), "disk-0f8fad5bd9"),
        (Naming("disk", 32), "disk-0f8fad5bd9cb469fa16570867728950e"),
        (Naming(template="k8s-${pvc.namespace}-${pvc.name}"), "k8s-apps-data-0-0f8fad5bd9cb469f"),
        (Naming(uid_length=20, template="${pvc.name}"), "data-0-0f8fad5bd9cb469fa165"),
    ],
)
def test_a_name_ends_in_the_claims_uid(naming, name):
    assert naming.name(Reference(namespace="apps", name="data.0", uid=UID)) == name


def test_whatever_a_claim_is_called_its_templated_name_is_valid_and_keeps_16_digits_of_its_uid():
    rng, naming = random.Random(1), Naming(template="${pvc.namespace}-${pvc.name}")
    for _ in range(2000):
        name = "a" + "".join(rng.choices(["a", "0", "-", "a.b"], k=rng.randrange(80))) + "z"
        uid = uuid.UUID(int=rng.getrandbits(128))
        made = naming.name(Reference(namespace="n" * rng.randint(1, 63), name=name, uid=str(uid)))
        assert is_dns_label(made) and made.endswith(f"-{uid.hex[:16]}")


@pytest.mark.parametrize(
    "given",
    [
        {"prefix": ""},
        {"prefix": "My_Disk"},
        {"uid_length": 0},
        {"uid_length": 0, "template": "${pvc.name}"},
        {"template": "a.b"},
        {"template": "${pvc.name}", "uid_length": 15},
        {"template": "${pvc.annotations['name']}"},
        {"template": "-${pvc.name}"},
    ],
)
def test_settings_that_make_invalid_or_guessable_names_are_refused(given):
    with pytest.raises(UsageError, match="--volume-name-"):
        Naming(**given)
