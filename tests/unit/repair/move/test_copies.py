import pytest

from provisioner.devcluster.objects import ZONE
from provisioner.kube.api.types import StorageClass
from provisioner.repair.move.copies import successor_of
from tests.unit.repair.scenes import released


def test_the_new_pv_keeps_what_people_put_on_the_old_one_and_its_file_system():
    old, restored = released("old", "a", mountOptions=["noatime"]), released("new", "b", claim="move-1")
    old["metadata"]["labels"] = {ZONE: "a", "team": "shop", "app.kubernetes.io/name": "db"}
    old["spec"]["csi"]["fsType"], restored["spec"]["csi"]["fsType"] = "ext4", "xfs"
    new = successor_of(old, restored, StorageClass())
    assert new["metadata"]["labels"] == {"team": "shop", "app.kubernetes.io/name": "db"}
    spec = new["spec"]
    assert (new["metadata"]["name"], spec["claimRef"], spec["mountOptions"]) == (
        "old",
        old["spec"]["claimRef"],
        ["noatime"],
    )
    assert (spec["csi"]["volumeHandle"], spec["csi"]["fsType"]) == ("new", "ext4")


@pytest.mark.parametrize(
    ("old", "of_class", "new"),
    [
        ("Delete", "Delete", "Delete"),
        ("Retain", "Delete", "Retain"),
        ("Delete", "Retain", "Retain"),
        ("Delete", None, "Retain"),
    ],
)
def test_the_new_disk_goes_with_its_claim_only_if_the_old_one_would_have_and_its_class_agrees(old, of_class, new):
    storage_class = of_class and StorageClass(reclaim_policy=of_class)
    successor = successor_of(released("old", "a", policy=old), released("new", "b"), storage_class)
    assert successor["spec"]["persistentVolumeReclaimPolicy"] == new
