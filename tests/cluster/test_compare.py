"""compare on a live cluster, where the API server has stored the PVs with its defaults."""

from provisioner.devcluster import objects
from provisioner.devcluster.objects import CSI, DRIVER, DRIVER_ZONE, ZONE
from tests.harness import handed_claim, release, wait_for_volume
from tests.unit.diagnose.running import run
from tests.unit.diagnose.scenes import controller

FLAGS = ("--volume-name-prefix=vol", "--default-fstype=ext4")


def test_it_takes_the_workloads_flags_and_foresees_what_a_started_sidecar_does(api, cluster, driver, start_sidecar):
    api.create_all([*objects.zonal_nodes("a"), objects.storage_class("fast"), controller(*FLAGS)])
    sidecar = start_sidecar(driver, *FLAGS, "--topology-translation=off")
    kept, dropped = (api.create(handed_claim(name, "fast", "a-1")) for name in ("kept", "dropped"))
    wait_for_volume(api, kept)
    doomed = wait_for_volume(api, dropped)
    sidecar.stop()
    release(api, dropped, doomed)
    waiting = api.create(handed_claim("waiting", "fast", "a-1"))
    command = ["compare", "-n", CSI, "deployment/controller", "--kubeconfig", cluster.kubeconfig(), "-o", "json"]

    ran = run(*command, f"--topology-key-map={DRIVER_ZONE}={ZONE}")
    assert (ran.status, ran.json["driver"]) == (0, DRIVER) and ran.json["compared"] >= 1
    assert "spec.nodeAffinity" in [one["field"] for one in ran.json["differences"] if one["intended"]]
    assert run(*command, "--default-fstype=xfs").status == 1
    blind = run("compare", "--driver", DRIVER, "--kubeconfig", cluster.kubeconfig("nobody"))
    assert blind.status == 2 and "must list all PVs" in blind.err

    create, delete = ran.json["atStart"]
    assert (delete["action"], delete["object"]) == ("delete", f"pv/{doomed['metadata']['name']}")
    assert not driver.calls("DeleteVolume")
    start_sidecar(driver, *FLAGS)
    assert create["detail"] == f"volume {wait_for_volume(api, waiting)['metadata']['name']}"
    api.wait_gone("PersistentVolume", doomed["metadata"]["name"])
