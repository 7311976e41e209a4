"""What `--keep` adds after the story: a volume for the user to mend, a shell's settings, and a sidecar to swap."""

import json
import shlex
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path

from provisioner.demo.stage import COMMAND, Stage
from provisioner.demo.view import View
from provisioner.devcluster import objects, programs
from provisioner.devcluster.moving import pods_become_ready
from provisioner.devcluster.objects import Object
from provisioner.errors import UsageError


def hand_over(stage: Stage, view: View) -> None:
    """Tells the user what to try, and returns at Ctrl-C."""
    with pods_become_ready(stage.cluster.api):
        _strand_a_pod(stage)
        settings = write_shell_settings(stage.cluster.folder, stage.kubeconfig)
        with suppress(KeyboardInterrupt):
            _show_what_to_try(stage, view, settings)
            while True:
                signal.pause()


def _strand_a_pod(stage: Stage) -> None:
    """Drains the zone that holds the volume of a StatefulSet's pod."""
    api = stage.cluster.api
    api.create(objects.stateful_set("queue", "standard", 1))
    node = api.wait("Pod", "queue-0", lambda pod: pod["status"]["phase"] == "Running")["spec"]["nodeName"]
    zone = api.wait("Node", node)["metadata"]["labels"][objects.ZONE]
    for neighbour in api.list("Node", labels=f"{objects.ZONE}={zone}"):
        api.patch("Node", neighbour["metadata"]["name"], {"spec": {"unschedulable": True}})
    api.delete("Pod", "queue-0")
    api.wait("Pod", "queue-0", is_unschedulable)


def is_unschedulable(pod: Object) -> bool:
    return any(condition.get("reason") == "Unschedulable" for condition in pod["status"]["conditions"])


def write_shell_settings(folder: Path, kubeconfig: Path) -> Path:
    """A file for a shell to read. It selects the cluster, and puts this installation and a kubectl on the PATH."""
    commands = folder / "bin"
    commands.mkdir()
    launcher = commands / "csi-provisioner"
    launcher.write_text(f'#!/bin/sh\nexec {shlex.join(COMMAND)} "$@"\n')
    launcher.chmod(0o755)
    if not shutil.which("kubectl"):
        try:
            (commands / "kubectl").symlink_to(programs.kubectl().resolve())
        except UsageError as error:
            print(f"The demo goes on without kubectl. {error}", file=sys.stderr)
    settings = folder / "settings.sh"
    settings.write_text(
        f'export KUBECONFIG={shlex.quote(str(kubeconfig))}\nexport PATH={shlex.quote(str(commands))}:"$PATH"\n'
    )
    return settings


def _show_what_to_try(stage: Stage, view: View, settings: Path) -> None:
    def show(text: str, *commands: list[str]) -> None:
        view.say(text)
        view.console.print()
        for command in commands:
            view.command(shlex.join(command))

    view.chapter(
        "Your turn", "Everything keeps running until you press Ctrl-C. Placed pods are called Running, but run nothing."
    )
    show(
        "In each other terminal, begin with the first line. It selects this cluster, and sets the PATH.",
        [".", str(settings)],
        ["kubectl", "get", "pods,pvc,pv"],
    )
    show("The sidecar that runs now has this log:", ["tail", "-f", str(stage.sidecar.log_file)])
    show(
        "One more pod is stuck, because its zone is cordoned. This names a `move` that mends it, once you add --apply. "
        "To undo that, uncordon the nodes, and run the `rebind` that it prints.",
        ["csi-provisioner", "explain", "-A"],
    )

    # KUBECONFIG would beat a --kubeconfig, so it is what gives the sidecar its own account.
    start = ["env", f"KUBECONFIG={stage.sidecar_kubeconfig}", f"POD_NAMESPACE={objects.CSI}"]
    address = f"--csi-address={stage.socket}"
    this_sidecar = [*start, "csi-provisioner", address, *stage.driver.flags]
    show(
        "To rehearse a swap, first put your Go sidecar in this one's place. There are no containers here, so a sidecar "
        "is a process that takes a terminal of its own:",
        ["kill", str(stage.sidecar.pid)],
        [*start, "PATH/TO/GO-SIDECAR", address],
    )
    show(
        "Each time you run this, it makes a claim that needs no pod:",
        ["kubectl", "create", "-f", str(write_claim(stage.cluster.folder))],
    )
    show(
        "Check before you swap. With no Deployment here, doctor audits only the storage. The last line is the dry run, "
        "which goes on until Ctrl-C: make a claim meanwhile.",
        ["csi-provisioner", "doctor", *stage.driver.flags],
        ["csi-provisioner", "compare", f"--driver={stage.driver.name}", *stage.driver.flags],
        [*this_sidecar, "--dry-run"],
    )
    show(
        "To swap, end the Go sidecar with Ctrl-C, and run this. With --v=2 it logs each volume.",
        [*this_sidecar, "--v=2"],
    )
    view.say("To go back, see that doctor lists no journal entry, end this sidecar, and start the Go sidecar again.")


def write_claim(folder: Path) -> Path:
    """A manifest that can be created again and again, of the story's class that binds at once."""
    claim = {"apiVersion": "v1", **objects.claim("", "at-once")}
    claim["metadata"] = {"generateName": "trial-", "namespace": objects.APPS}
    file = folder / "claim.json"
    file.write_text(json.dumps(claim, indent=2))
    return file
