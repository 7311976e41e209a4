"""What counts of an entry that somebody may have edited."""

import msgspec
import pytest
from msgspec.structs import replace

from provisioner.devcluster import objects
from provisioner.devcluster.objects import DRIVER
from provisioner.kube.api.types import StorageClass
from provisioner.sidecar.claims.confirmation import clean_up_of, confirmed_request, lies_within
from provisioner.topology.requirement import Requirement
from provisioner.volumes.volume_request import SecretRef
from tests.harness.journal import volume_request

LOGIN, FOREIGN = SecretRef("apps", "login"), SecretRef("payroll", "login")
PASSED = {"csi.storage.k8s.io/pvc/name": "data"}
STORED = volume_request(class_uid="1", parameters={"share": "scratch", **PASSED}, secrets={"provisioner": LOGIN})


def classes(name="fast", uid="1", policy="Delete", share="scratch", secret="login"):
    parameters = {
        "share": share,
        "csi.storage.k8s.io/provisioner-secret-name": secret,
        "csi.storage.k8s.io/provisioner-secret-namespace": "${pvc.namespace}",
    }
    body = objects.storage_class(name, reclaimPolicy=policy, parameters=parameters, mountOptions=["password=x"])
    body["metadata"]["uid"] = uid
    return {name: msgspec.convert(body, StorageClass)}


def test_a_waiting_claim_gets_the_stored_node_and_the_live_mount_options():
    built = replace(STORED, node="b-1", class_uid="2", mount_options=("password=x",))
    assert confirmed_request(replace(STORED, node="a-1"), built) == replace(built, node="a-1", class_uid="1")


@pytest.mark.parametrize(
    "edit",
    [
        {"name": "pvc-of-another"},
        {"size": 1},
        {"reclaim_policy": "Retain"},
        {"parameters": {"share": "payroll"}},
        {"secrets": {"provisioner": FOREIGN}},
        {"source_handle": "disk-of-another"},
        {"mutable_parameters": {"iops": "64000"}},
    ],
    ids=str,
)
def test_any_other_difference_leaves_an_entry_unconfirmed(edit):
    assert confirmed_request(replace(STORED, **edit), STORED) is None


def test_an_entry_must_ask_for_places_that_the_class_allows():
    a, b, rack_in_a = (("zone", "a"),), (("zone", "b"),), (("rack", "1"), ("zone", "a"))
    assert lies_within(Requirement((a, rack_in_a)), Requirement((a,)))
    assert not lies_within(Requirement((a, b)), Requirement((a,)))
    assert not lies_within(None, Requirement((a,)))
    assert lies_within(Requirement((b,)), None)


@pytest.mark.parametrize("uid", ["1", "of the class that was created again"])
def test_an_entry_that_its_class_agrees_with_may_get_a_volume(uid):
    assert clean_up_of(STORED, classes(uid=uid), DRIVER) == (replace(STORED, mount_options=("password=x",)), True)


@pytest.mark.parametrize(
    ("edit", "sent"),
    [
        ({"parameters": {"share": "payroll", **PASSED}}, {}),
        ({"secrets": {"provisioner": FOREIGN}}, {"secrets": {}}),
        ({"secrets": {"provisioner": LOGIN, "node-stage": FOREIGN}}, {}),
        ({"reclaim_policy": "Retain"}, {"reclaim_policy": "Retain"}),
        ({"provisioner": "other"}, {"provisioner": "other"}),
    ],
    ids=str,
)
def test_an_edited_entry_gets_no_volume_and_sends_only_what_the_class_says(edit, sent):
    assert clean_up_of(replace(STORED, **edit), classes(), DRIVER) == (replace(STORED, **sent), False)


def test_the_stored_policy_deletes_nothing_that_the_live_class_retains():
    assert clean_up_of(STORED, classes(uid="2", policy="Retain"), DRIVER).request.reclaim_policy == "Retain"


def test_without_its_class_an_entry_cleans_up_with_a_secret_only_if_a_class_names_it_for_those_parameters():
    assert clean_up_of(STORED, classes(uid="2", share="corrected"), DRIVER) == (replace(STORED, secrets={}), False)
    assert clean_up_of(STORED, classes("other"), DRIVER) == (STORED, False)
    assert clean_up_of(STORED, classes("other", secret="its-own"), DRIVER) == (replace(STORED, secrets={}), False)


def test_without_its_class_only_an_entry_with_nothing_to_vouch_for_may_get_a_volume():
    plain = replace(STORED, parameters=PASSED, secrets={})
    assert clean_up_of(plain, {}, DRIVER).may_write_volume
    assert not clean_up_of(plain, classes(), DRIVER).may_write_volume
    assert not clean_up_of(replace(STORED, secrets={}), {}, DRIVER).may_write_volume
    assert not clean_up_of(replace(STORED, parameters={}), {}, DRIVER).may_write_volume


def test_a_secret_that_a_deleted_claims_annotation_named_is_not_read():
    assert clean_up_of(STORED, classes(secret="${pvc.annotations['login']}"), DRIVER).request.secrets == {}


def test_mount_options_that_somebody_has_put_into_an_entry_are_dropped():
    edited = volume_request(mount_options=("suid",))
    assert clean_up_of(edited, {}, DRIVER) == (replace(edited, mount_options=()), True)
