import pytest

from provisioner.devcluster import objects
from provisioner.devcluster.objects import APPS
from provisioner.repair.rebind.planning import Planner
from tests.unit.diagnose.scenes import attachment
from tests.unit.repair.scenes import BASE, bound, database, placement_of, pod, released


def plan(made, **pairs):
    pairs = {f"{template}-db-0": volume for template, volume in pairs.items()}
    [job] = Planner(placement_of(BASE + made), APPS, pairs).plan()
    return job.outcome


@pytest.mark.parametrize(
    ("made", "given", "cause"),
    [
        (bound("theirs", "a"), "pv-theirs", "belongs to claim apps/theirs"),
        ([released("old", "a", policy="Delete")], "old", "may be deleting its disk"),
        ([released("old", "a", capacity={"storage": "1Mi"})], "old", "has 1Mi and not 1Gi"),
        ([released("old", "a", volumeMode="Block")], "old", "volumeMode is Block"),
        ([released("old", "a"), attachment("old", "a-1")], "old", "still attached"),
        ([released("old", "a", handle="pv-theirs"), *bound("theirs", "a")], "old", "has the same disk"),
        ([released("old", "nowhere")], "old", "Pod db-0 could not run"),
    ],
)
def test_what_is_refused(made, given, cause):
    outcome = plan(database("a") + made, data=given)
    assert (outcome.status, cause in outcome.cause) == ("refused", True), outcome


def test_claims_that_moved_together_go_back_together():
    made = [*database("b", ("data", "log")), released("d", "a"), released("l", "a", claim="log-db-0")]
    assert "`csi-provisioner rebind pvc/data-db-0 pv/d pvc/log-db-0 pv/l -n apps`" in plan(made, data="d").remedy
    both = plan(made, data="d", log="l")
    assert (both.status, both.pods) == ("planned", ["db-0"])


def test_the_plan_says_whose_data_a_volume_has():
    outcome = plan([*database("a"), released("old", "a", claim="payroll")], data="old")
    assert outcome.notes == ["PV old has the data of claim apps/payroll."]


def test_a_shared_claim_is_not_given_a_twin_of_its_own_volume():
    shared = {"accessModes": ["ReadWriteMany"]}
    made = [*bound("data-db-0", "a", **shared), released("twin", "a", handle="pv-data-db-0", **shared)]
    assert "has already" in plan(made, data="twin").cause


def test_a_pending_claim_is_not_given_a_volume_that_its_pod_cannot_reach():
    claim = objects.claim("data-db-0", "fast") | {"status": {"phase": "Pending"}}
    made = [
        claim,
        pod("db-0", ["data-db-0"], nodeSelector={objects.ZONE: "a"}),
        released("far", "c"),
        released("near", "a"),
    ]
    assert [plan(made, data=name).status for name in ("far", "near")] == ["refused", "planned"]
