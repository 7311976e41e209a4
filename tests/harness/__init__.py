"""What tests on a real control plane share. The fixtures need no import.

    from provisioner.devcluster import objects
    from provisioner.devcluster.objects import DRIVER_ZONE, ZONE
    from tests.harness import MAP_ZONE, affinity, eventually, handed_claim, release, wait_for_volume

    def test_a_volume_lives_as_long_as_its_claim(api, driver, start_sidecar):
        api.create_all([*objects.zonal_nodes(["a", "b"]), objects.storage_class("fast")])
        start_sidecar(driver, "--strict-topology", MAP_ZONE)
        claim = api.create(handed_claim("data", "fast", node="b-1"))

        pv = wait_for_volume(api, claim)
        [request] = driver.calls("CreateVolume")
        assert request.accessibility_requirements.preferred[0].segments == {DRIVER_ZONE: "b"}
        assert affinity(pv) == [{ZONE: ["b"]}]

        release(api, claim, pv)
        eventually(lambda: not driver.disks())

Each test process has one etcd and API server. A test finds them empty but for the namespaces `apps` (the default) and
`csi` (the sidecar's, with its Leases), and the stock RBAC of the user `sidecar`. Whatever it creates is wiped.

Fixtures
    api                 The admin's `devcluster.client.Client`. Objects are dicts, and kinds are spelled as in the API:
                        create(obj) (with its status), create_all(objs), apply(obj), replace(obj),
                        get(kind, name, namespace) or None, list(kind, namespace, labels=, fields=),
                        patch(kind, name, change, namespace, subresource=), delete(kind, name, namespace, force=),
                        wait(kind, name, until, namespace), wait_gone(kind, name, namespace), events(obj, reason).
                        A refusal raises ApiError, with `.status`. `devcluster.objects` builds nodes, classes,
                        claims, pods and StatefulSets, and `objects.named(kind, name, namespace, **fields)` the rest.
    cluster             The `devcluster.plane.ControlPlane`: kubeconfig(user, server=), certificate_user(name),
                        service_account_token(name, namespace), tokens, url, port, authority,
                        apiserver.kill()/start()/restart(), and requests(): the sidecar's API calls in this test,
                        each (verb, resource, name, status, uri). Users: admin, sidecar, nobody (no permissions).
    controller_manager  Runs the PV binder, PV and claim protection and the StatefulSet controller. Without it,
                        use handed_claim, bind and release. To bring it in late: cluster.controller_manager.start().
    scheduler           Runs kube-scheduler. Both are absent unless asked for, and stay up between tests that ask.
    permissions         withhold("nodes", "list", "watch"), withhold("leases"), restore().
    crds                install(), install("ReferenceGrant"), remove(): VolumeSnapshot, VolumeSnapshotContent and
                        ReferenceGrant, or if it is named, VolumeSnapshotClass. None is installed at first.
    driver              The mock driver, serving, with its default Config (name objects.DRIVER, any keys and zones).
                        calls(method), wait_for(method, count): the protobuf requests so far.
                        hold(method, after=False): blocks such calls; it has wait(count) and release().
                        hook = lambda method, request, proceed: …   may raise Status, block, or edit the reply.
                        config.faults.append(Fault("CreateVolume", StatusCode.UNAVAILABLE, times=2, after=True)),
                        disks(), add_disk(), add_snapshot(), stop(), start(), socket.
    start_driver        start_driver(name="ebs.csi.aws.com", zones=["a"], …): another, with these Config fields.
    start_sidecar       start_sidecar(driver_or_socket, *args, env={…}, kubeconfig=path) runs `csi-provisioner` as the
                        user `sidecar`, with an HTTP endpoint and --retry-interval-start=100ms; `args` come last, so
                        they win. None in `env` unsets. It returns at once, with: log, wait_for_log(text), http(path),
                        metric(name, **labels), kill(), stop() (SIGTERM; the exit status), signal(n), wait(),
                        start(), restart(), running, pid. TEST_SIDECAR in the environment names another program to run.
    proxy               In front of the API server: start_sidecar(…, kubeconfig=proxy.kubeconfig). It can hold, drop
                        or refuse calls, and silence or expire watches: see `proxy`.
    workspace           A short folder (`.folder`) and `.child(name, command, env, ready).start()` for any other
                        process, such as `[*COMMAND, "webhook"]`. All are killed after the test, and a failure
                        shows the end of their logs. Our own programs start as forks: see `forking`.

Functions
    eventually(check, timeout=30)   Polls until `check()` returns something true, and returns that.
    stays(check, seconds=1)         Fails if `check()` is ever false in that time.
    run_cli(*args, stdin=, env=)    Runs `csi-provisioner` to its end; a CompletedProcess with text.
    affinity(pv)                    Its node affinity as a list of alternatives, each {key: [values]}.
    handed_claim, volume_of, wait_for_volume, bind, release, set_phase, wait_for_event: see `volumes`.

MAP_ZONE is the flag that maps the mock driver's zone key, which has no preset, to the standard label.
"""

import time

from provisioner.devcluster.objects import DRIVER_ZONE, ZONE, affinity
from provisioner.devcluster.waiting import eventually
from tests.harness.sidecar import COMMAND, run_cli
from tests.harness.volumes import (
    bind,
    handed_claim,
    release,
    set_phase,
    volume_of,
    wait_for_event,
    wait_for_volume,
)

__all__ = [
    "COMMAND",
    "MAP_ZONE",
    "affinity",
    "bind",
    "eventually",
    "handed_claim",
    "release",
    "run_cli",
    "set_phase",
    "stays",
    "volume_of",
    "wait_for_event",
    "wait_for_volume",
]

MAP_ZONE = f"--topology-key-map={DRIVER_ZONE}={ZONE}"


def stays(check, seconds=1.0):
    started = time.monotonic()
    while (elapsed := time.monotonic() - started) < seconds:
        result = check()
        assert result, f"It stopped holding after {elapsed:.2f} s"
        time.sleep(0.05)
