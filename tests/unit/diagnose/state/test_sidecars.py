import msgspec

from provisioner.cli.sidecar import flags
from provisioner.devcluster.objects import CSI, named
from provisioner.diagnose.state.cluster_state import ClusterState
from provisioner.diagnose.state.kinds import KINDS
from provisioner.diagnose.state.sidecars import find_sidecars, sidecar_for
from tests.unit.diagnose.scenes import controller

DISKS, FILES = "disks.example.com", "files.example.com"


def sidecars_among(*objects):
    snapshot = ClusterState(0)
    for obj in (*objects, named("CSIDriver", DISKS), named("CSIDriver", FILES)):
        snapshot.apply(obj["kind"], msgspec.convert(obj, KINDS[obj["kind"]].shape))
    return find_sidecars(snapshot, flags.parse)


def test_the_holder_of_a_lease_ties_a_sidecar_to_its_driver_and_leaves_the_rest_to_the_other():
    workloads = [controller("--leader-election", name="csi"), controller(name="csi-two")]
    assert sidecar_for(sidecars_among(*workloads), DISKS) is None

    lease = named("Lease", "disks-example-com", CSI, spec={"holderIdentity": "csi-7d9f8b6c54-x2x9z"})
    sidecars = sidecars_among(*workloads, lease)
    assert [(one.drivers, one.identified) for one in sidecars] == [((DISKS,), True), ((FILES,), False)]
    assert [one.lease_of(DISKS) for one in sidecars] == [(CSI, "disks-example-com"), None]


def test_a_dry_run_beside_the_sidecar_is_not_taken_for_it():
    workload = controller(env=[{"name": "DRIVER", "value": FILES}])
    containers = workload["spec"]["template"]["spec"]["containers"]
    containers.insert(0, {"name": "trial", "image": "csi-provisioner:0.1.0", "args": ["--dry-run"]})
    [sidecar] = sidecars_among(workload)
    assert (sidecar.container.name, sidecar.drivers) == ("provisioner", (FILES,))
