"""PID 1 of the sandbox: starts a cluster, and runs pytest against it. Whatever it starts ends when it does.

    10.96.0.1       the API server. It has the address of the Service `kubernetes`, so pods need no kube-proxy
    10.0.0.1        a bridge, with node N at 10.0.0.1N
    10.244.N.0/24   the pods of node N

There is no default route and no DNS, so no packet can leave.
"""

import base64
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from provisioner.devcluster import programs
from provisioner.devcluster.certificates import Authority
from provisioner.devcluster.waiting import TimedOut, eventually

from . import CHECKOUT, OUTPUT, downloads, images, sandbox

API_SERVER = "10.96.0.1"
BRIDGE = "10.0.0.1"
ZONES = ("zone-a", "zone-b", "zone-c")
RUN = OUTPUT / "run"
LOGS = OUTPUT / "logs"


def main(pytest_arguments: Sequence[str]) -> int:
    if os.getpid() != 1:
        sys.exit("This changes mounts and routes, so it runs only in its sandbox. Use `python -m hack.e2e test`.")
    shutil.rmtree(LOGS, ignore_errors=True)
    LOGS.mkdir()
    # Nothing in here is reached through a proxy.
    os.environ["no_proxy"] = os.environ["NO_PROXY"] = "*"
    _create_bridge()
    authority = Authority(RUN)
    kubeconfig = _write_kubeconfig(RUN / "kubeconfig", authority, "admin", "system:masters")
    try:
        _start_control_plane(authority, kubeconfig)
        with ExitStack() as nodes:
            for number, name in enumerate(ZONES, start=1):
                _start_node(nodes, name, number, authority)
            ready = ["wait", "--for=condition=Ready", *(f"node/{name}" for name in ZONES)]
            eventually(lambda: _succeeds(kubeconfig, *ready), 120, "the nodes")
            options = [f"--kubeconfig={kubeconfig}", f"--image={images.IMAGE}", f"--basetemp={RUN / 'pytest'}"]
            pytest = [sys.executable, "-m", "pytest", "tests/e2e", *options, *pytest_arguments]
            return subprocess.call(pytest, cwd=CHECKOUT)
    except TimedOut as error:
        sys.exit(f"The cluster did not start. {error}. Its logs are in {LOGS}.")


def _ip(commands: str, *options: str) -> None:
    subprocess.run(["ip", *options, "-batch", "-"], input=commands, text=True, check=True)


def _create_bridge() -> None:
    subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/run"], check=True)  # For `ip netns`.
    _ip(f"""
        link set lo up
        link add nodes type bridge
        address add {BRIDGE}/24 dev nodes
        address add {API_SERVER}/32 dev nodes
        link set nodes up
    """)
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")


def _write_kubeconfig(file: Path, authority: Authority, user: str, group: str) -> Path:
    def embedded(pem: Path) -> str:
        return base64.b64encode(pem.read_bytes()).decode()

    pair = authority.client(user, [group])
    cluster = {"server": f"https://{API_SERVER}", "certificate-authority-data": embedded(authority.certificate)}
    credentials = {"client-certificate-data": embedded(pair.certificate), "client-key-data": embedded(pair.key)}
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "e2e",
        "clusters": [{"name": "e2e", "cluster": cluster}],
        "users": [{"name": "e2e", "user": credentials}],
        "contexts": [{"name": "e2e", "context": {"cluster": "e2e", "user": "e2e"}}],
    }
    file.write_text(json.dumps(config))
    return file


def _succeeds(kubeconfig: Path, *arguments: str) -> bool:
    command = [programs.kubectl(), f"--kubeconfig={kubeconfig}", f"--cache-dir={RUN / 'kubectl'}", *arguments]
    return subprocess.run(command, capture_output=True).returncode == 0


def _start(program: str, *flags: str) -> None:
    with (LOGS / f"{program}.log").open("wb") as log:
        subprocess.Popen([programs.control_plane() / program, *flags], cwd=RUN, env={}, stdout=log, stderr=log)


def _start_control_plane(authority: Authority, kubeconfig: Path) -> None:
    serving = authority.server(API_SERVER)
    signing = authority.client("service-accounts")
    to_kubelets = authority.client("kube-apiserver", ["system:masters"])
    _start("etcd", "--data-dir=etcd", "--unsafe-no-fsync")
    _start(
        "kube-apiserver",
        "--etcd-servers=http://127.0.0.1:2379",
        f"--bind-address={API_SERVER}",
        f"--advertise-address={API_SERVER}",
        "--secure-port=443",
        "--service-cluster-ip-range=10.96.0.0/16",
        f"--tls-cert-file={serving.certificate}",
        f"--tls-private-key-file={serving.key}",
        f"--client-ca-file={authority.certificate}",
        "--authorization-mode=Node,RBAC",
        f"--service-account-issuer=https://{API_SERVER}",
        f"--service-account-key-file={signing.certificate}",
        f"--service-account-signing-key-file={signing.key}",
        f"--kubelet-client-certificate={to_kubelets.certificate}",
        f"--kubelet-client-key={to_kubelets.key}",
        "--kubelet-preferred-address-types=InternalIP",
        "--allow-privileged",
        "--enable-aggregator-routing",  # It calls a webhook's pods directly, and not through their Service.
    )
    eventually(lambda: _succeeds(kubeconfig, "get", "--raw=/readyz"), 120, "the API server")
    common = [f"--kubeconfig={kubeconfig}", "--leader-elect=false", "--secure-port=0"]
    _start("kube-scheduler", *common)
    _start(
        "kube-controller-manager",
        *common,
        f"--root-ca-file={authority.certificate}",
        f"--service-account-private-key-file={signing.key}",
        "--flex-volume-plugin-dir=flex",
    )


def _start_node(nodes: ExitStack, name: str, number: int, authority: Authority) -> None:
    address = f"10.0.0.1{number}"
    pod_subnet = f"10.244.{number}.0/24"
    network = _connect_node(name, address, pod_subnet)

    folder = RUN / name
    settings = folder / "var/node"
    settings.mkdir(parents=True)
    (settings / "name").write_text(name)
    (settings / "address").write_text(address)
    ipam = {"type": "host-local", "subnet": pod_subnet, "routes": [{"dst": "10.0.0.0/8"}]}
    bridge = {"type": "bridge", "isGateway": True, "ipam": ipam}
    (settings / "pods.conflist").write_text(json.dumps({"cniVersion": "1.0.0", "name": "pods", "plugins": [bridge]}))
    shutil.copy(authority.certificate, settings / "ca.crt")
    _write_kubeconfig(settings / "kubeconfig", authority, f"system:node:{name}", "system:nodes")
    _copy_image_store(folder / "var/lib/containerd")

    shared_storage = RUN / "storage"
    shared_storage.mkdir(exist_ok=True)
    pod_logs = LOGS / f"{name}-pods"
    pod_logs.mkdir()
    binds = {"/kubernetes": programs.control_plane(), "/var/lib/csi-mock": shared_storage, "/var/log/pods": pod_logs}
    command = sandbox.in_node_root(downloads.node_root(), folder, binds, "run-node.sh")
    log = nodes.enter_context((LOGS / f"{name}.log").open("wb"))
    nodes.enter_context(sandbox.sandbox(name, command, network=network, log=log))


def _connect_node(name: str, address: str, pod_subnet: str) -> Path:
    """Return a new network namespace that is plugged into the bridge."""
    _ip(f"""
        netns add {name}
        link add {name} type veth peer name eth0 netns {name}
        link set {name} master nodes up
        route add {pod_subnet} via {address}
    """)
    inside = f"""
        link set lo up
        address add {address}/24 dev eth0
        link set eth0 up
        route add 10.0.0.0/8 via {BRIDGE}
    """
    _ip(inside, "-netns", name)
    return Path("/run/netns", name)


def _copy_image_store(target: Path) -> None:
    """The layers never change, so the nodes share them as hard links. Each needs databases of its own."""
    target.parent.mkdir()
    subprocess.run(["cp", "--archive", "--link", images.STORE, target], check=True)
    for database in target.glob("*/*.db"):
        database.unlink()
        shutil.copy(images.STORE / database.relative_to(target), database)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
