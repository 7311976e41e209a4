"""The chapters of the demo. Each checks that what it tells has really happened."""

import shlex
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack

from rich.text import Text

from provisioner.csi.errors import CallFailed
from provisioner.demo.playground import hand_over, is_unschedulable
from provisioner.demo.stage import COMMAND, DemoDriver, Stage, check_installed, environment, set_up
from provisioner.demo.view import View, journey, picture
from provisioner.devcluster import objects, programs
from provisioner.devcluster.client import RequestFailed
from provisioner.devcluster.moving import snapshot_class
from provisioner.devcluster.processes import Child, StartError
from provisioner.devcluster.waiting import TimedOut, eventually

CLAIM = "PersistentVolumeClaim"
REPLICAS = 3


class Failed(Exception):
    """A step did not end as the demo says it does."""


class Story:
    def __init__(self, stage: Stage, view: View) -> None:
        self.stage, self.view, self.api = stage, view, stage.cluster.api

    def tell(self) -> None:
        self.view.done("etcd, kube-apiserver, kube-controller-manager and kube-scheduler")
        self.view.done(self.stage.driver.title)
        self.view.done("the sidecar, with the permissions that drivers' own manifests give it")
        self.provision()
        self.compare()
        self.delete()
        self.crash()
        self.explain()
        self.mend()

    def provision(self) -> None:
        self.view.chapter(
            "Each disk follows its pod",
            f"The StatefulSet web has {REPLICAS} replicas, which must be in different zones. "
            "The scheduler picks a node for each, and the sidecar asks the driver for a disk there.",
        )
        self.api.create(objects.storage_class("standard", self.stage.driver.name))
        self.api.create(objects.stateful_set("web", "standard", REPLICAS, affinity=objects.apart({"app": "web"})))
        for replica in range(REPLICAS):
            zone = self._zone_of(f"web-{replica}")
            claim = self.api.wait(CLAIM, f"data-web-{replica}")
            pv = self.api.wait("PersistentVolume", claim["spec"]["volumeName"])
            self.view.show(
                journey(claim, pv, self.stage.tap.creations[pv["metadata"]["name"]], self.stage.driver.zone_key)
            )
            if objects.affinity(pv) != [{objects.ZONE: [zone]}]:
                raise Failed(f"The PV of web-{replica} should name {objects.ZONE} = {zone}.")
        self.view.say(
            "The driver names a zone by a key of its own. The PVs have the standard label instead, which needs no "
            "knowledge of the driver to read. The sidecar first proved that both admit the same nodes. "
            + (
                "It knows the pair from --topology-key-map."
                if self.stage.driver.flags
                else "It has a preset for this key."
            )
        )
        self.view.show(picture(self.stage))

    def compare(self) -> None:
        self.view.chapter(
            "A swap is tried on paper",
            "compare builds the PV that this sidecar would write for each claim, and holds it against the one that "
            "exists. You would run it on the Go sidecar's PVs. Here it catches a flag that would change them.",
        )
        args = ["compare", f"--driver={self.stage.driver.name}", *self.stage.driver.flags]
        if f"{REPLICAS} volumes compared" not in self._run(args, expected_status=0):
            raise Failed(f"compare should have compared {REPLICAS} volumes.")
        self._run([*args, "--default-fstype=xfs"], expected_status=1)

    def delete(self) -> None:
        self.view.chapter("Disks go with their claims", "The StatefulSet is deleted, and then each of its claims.")
        self.view.console.print()
        self.api.delete("StatefulSet", "web")
        for replica in range(REPLICAS):
            name = f"data-web-{replica}"
            pv = self.api.wait(CLAIM, name)["spec"]["volumeName"]
            disk = self.stage.tap.creations[pv].volume.volume_id
            self.api.delete("Pod", f"web-{replica}")  # No garbage collector runs here.
            self.api.delete(CLAIM, name)
            self.api.wait_gone("PersistentVolume", pv)
            if disk in self._disks():
                raise Failed(f"The PV of {name} is gone, but its disk {disk} is not.")
            self.view.done(f"{name} is gone, and so is {disk}")
        self.view.show(picture(self.stage))

    def crash(self) -> None:
        self.view.chapter(
            "A crash leaks nothing",
            "The driver makes a disk for a new claim. Before the reply arrives, the sidecar is killed and the claim "
            "is deleted. Now no claim or PV refers to that disk, and it would be billed for ever.",
        )
        tap = self.stage.tap
        tap.replies.clear()
        self.api.create(objects.storage_class("at-once", self.stage.driver.name, immediate=True))
        pv = "pvc-" + self.api.create(objects.claim("scratch", "at-once"))["metadata"]["uid"]
        self._wait("the disk of the claim scratch", lambda: pv in tap.creations)
        self.stage.sidecar.kill()
        tap.replies.set()
        self.api.delete(CLAIM, "scratch")
        self.api.wait_gone(CLAIM, "scratch")
        self.view.show(picture(self.stage))
        self.view.say("But the sidecar wrote the request in its journal before sending it. It starts again:")
        self.view.console.print()
        self.stage.sidecar.start()
        self._wait("the lost disk to go", lambda: not self._disks() and not self.api.list("PersistentVolume"))
        self.view.done(f"{tap.creations[pv].volume.volume_id} is found and deleted")

    def explain(self) -> None:
        self.view.chapter(
            "A stuck pod is explained",
            "The pod backup must keep out of the zone of the pod db, but its volume was made in that very zone.",
        )
        self.api.create(objects.claim("db-data", "standard"))
        self.api.create(objects.pod("db", ["db-data"], labels={"app": "db"}))
        self._zone_of("db")
        self.api.create(objects.claim("backup-data", "standard", node=self.api.wait("Pod", "db")["spec"]["nodeName"]))
        self.api.wait(CLAIM, "backup-data", lambda claim: claim["status"]["phase"] == "Bound")
        self.api.create(objects.pod("backup", ["backup-data"], affinity=objects.apart({"app": "db"})))
        self.api.wait("Pod", "backup", is_unschedulable)
        self.view.show(picture(self.stage))
        self.view.say("It stays Pending. Why?")
        self._run(["explain", "pod/backup", "-n", objects.APPS], expected_status=1)

    def mend(self) -> None:
        self.view.chapter(
            "And it is mended",
            "move finds a zone in which the pod can run, and copies the volume there through a snapshot. "
            "The claim keeps its name, and the pod is not edited.",
        )
        self.api.create(snapshot_class("standard", self.stage.driver.name))
        self._run(["move", "pvc/backup-data", "-n", objects.APPS, "--apply"], expected_status=0)
        if self._zone_of("backup") == self._zone_of("db") or len(self._disks()) != 3:
            raise Failed("The pod backup should be in a zone of its own, and its old disk should be kept.")
        self.view.show(picture(self.stage))

    def _run(self, args: list[str], *, expected_status: int) -> str:
        """Shows a command and its output, which is also returned."""
        args = [*args, "--kubeconfig", str(self.stage.kubeconfig)]
        console = self.view.console
        console.print()
        self.view.command(shlex.join(["csi-provisioner", *args]))
        env = environment() | {"COLUMNS": str(console.width - 2)}
        if console.is_terminal:
            env["FORCE_COLOR"] = "1"
        run = subprocess.run(COMMAND + args, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        self.view.output(run.stdout)
        # A crash also ends with status 1, but with nothing on standard output.
        if run.returncode != expected_status or not run.stdout:
            raise Failed(f"{args[0]} ended with status {run.returncode}, not {expected_status}.\n{run.stderr}")
        return run.stdout

    def _zone_of(self, pod: str) -> str:
        """Waits until the pod is placed, which the scheduler does only once its claims are bound."""
        self._wait(f"pod {pod} to be placed", lambda: "nodeName" in (self.api.get("Pod", pod) or {}).get("spec", ()))
        node = self.api.wait("Node", self.api.wait("Pod", pod)["spec"]["nodeName"])
        return str(node["metadata"]["labels"][objects.ZONE])

    def _disks(self) -> list[str]:
        return [disk.volume_id for disk in self.stage.tap.disks()]

    def _wait(self, what: str, condition: Callable[[], object]) -> None:
        def ended() -> list[Child]:
            return [child for child in self.stage.cluster.workspace.children if not child.running]

        with self.view.console.status(Text(f"Waiting for {what}", "dim")):
            eventually(lambda: ended() or condition(), 60, what)
        for child in ended():
            log = "" if child is self.stage.sidecar else f"\n{child.log_tail()}"  # The sidecar's is always shown.
            raise Failed(f"{child.name} ended with status {child.wait()}.{log}")


def run_demo(driver: DemoDriver, keep: bool) -> int:
    check_installed(driver)
    view = View()
    programs.control_plane()  # Its progress bar must not share the terminal with a spinner.
    view.chapter(
        "A cluster on this machine", "It has three zones of two nodes. It runs no kubelets, and no containers."
    )
    view.console.print()
    stage = None
    with ExitStack() as stack:
        try:
            with view.console.status(Text("Starting", "dim")):
                stage = stack.enter_context(set_up(driver))
            Story(stage, view).tell()
            if keep:
                hand_over(stage, view)
        except BrokenPipeError:
            raise  # The reader has left, as `head` does.
        except (Failed, StartError, TimedOut, RequestFailed, CallFailed, OSError) as error:
            print(f"\nThe demo failed. {error}", file=sys.stderr)
            if log := stage and stage.sidecar.log_tail():
                print(f"\nThe end of the sidecar's log:\n{log}", file=sys.stderr)
            return 1
    view.say("Everything is stopped and removed." + ("" if keep else " With --keep it stays up, to try things on."))
    return 0
