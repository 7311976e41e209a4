"""The sidecar as it really runs: a process with a service account's files and no kubeconfig."""

import os
import socket

from provisioner.devcluster.certificates import Authority
from provisioner.devcluster.objects import CSI
from provisioner.devcluster.pod import PodCredentials
from tests.harness import eventually, wait_for_event, wait_for_volume
from tests.harness.asking import claim_with_class
from tests.harness.permissions import USER
from tests.harness.sidecar import SIDECAR

# Taking over at once needs a lock that is named after the Lease, and that a test in another process must not hold.
DRIVER = LEASE = f"in-pod-{os.getpid()}"


def test_it_waits_for_the_right_ca_leads_under_its_pods_name_and_takes_over_at_once_after_a_restart(
    api, cluster, workspace, start_driver, tmp_path
):
    driver = start_driver(name=DRIVER, topology=False)
    pod = PodCredentials(cluster, cluster.tokens[USER], CSI)
    trusted = (pod.folder / "ca.crt").read_bytes()
    (pod.folder / "ca.crt").write_bytes(Authority(tmp_path).certificate.read_bytes())
    times = ["--leader-election-lease-duration=1h", "--leader-election-retry-period=250ms"]
    command = pod.wrap([*SIDECAR, f"--csi-address={driver.socket}", "--leader-election", *times])
    environment = {**os.environ, **pod.environment, "PYTHONPROFILEIMPORTTIME": "1"}
    sidecar = workspace.child("sidecar", command, environment).start()

    eventually(lambda: "certificate cannot be verified" in sidecar.log)
    (pod.folder / "ca.crt").write_bytes(trusted)
    wait_for_volume(api, claim_with_class(api, "first", driver=DRIVER))
    lease = api.get("Lease", LEASE, CSI)
    assert lease["spec"]["holderIdentity"] == socket.gethostname()
    wait_for_event(api, lease, "LeaderElection", f"{socket.gethostname()} became leader")
    imported = {line.rpartition("|")[2].strip() for line in sidecar.log.splitlines() if line.startswith("import time")}
    assert "aiohttp" in imported and not imported & {"kubernetes", "yaml"}

    sidecar.kill()
    sidecar.start()
    wait_for_volume(api, claim_with_class(api, "second", driver=DRIVER))
    assert api.get("Lease", LEASE, CSI)["spec"]["leaseTransitions"] == 1
    assert sidecar.stop() == 0
    wait_for_event(api, lease, "LeaderElection", "stopped leading")
    assert cluster.tokens[USER] not in sidecar.log
