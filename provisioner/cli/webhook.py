"""`csi-provisioner webhook`: gives hand-made PVs the topology of their disks."""

import argparse
import asyncio
from contextlib import AsyncExitStack, suppress
from datetime import timedelta
from pathlib import Path

from provisioner import logs
from provisioner.cli.cluster import config_from
from provisioner.cli.parser import Flag, Parser
from provisioner.cli.topology_flags import add_topology_flags, policy_from
from provisioner.cli.values import duration, positive_duration
from provisioner.csi.connection import ReadOnlyDriver
from provisioner.errors import UsageError
from provisioner.kube import config
from provisioner.kube.api.names import is_dns_label
from provisioner.kube.api.resources import CSI_NODES, NAMESPACES, NODES, SECRETS
from provisioner.kube.api.types import CSINode, Node, Object
from provisioner.kube.client import Client
from provisioner.kube.errors import ApiError
from provisioner.kube.informer import Informer
from provisioner.labelling import lifetime, providers
from provisioner.labelling.indexes import Indexes
from provisioner.labelling.webhook import server
from provisioner.labelling.webhook.admission import Admission
from provisioner.labelling.webhook.csi_disks import CsiDisks
from provisioner.labelling.webhook.registration import OwnCertificate, Registration
from provisioner.labelling.webhook.tls import CertificateFiles, ServerTls
from provisioner.topology.index import node_facts
from provisioner.topology.policy import check_policy

SHIPPED = "csi-provisioner-webhook"


def _address(text: str) -> tuple[str, int]:
    host, _, port = text.rpartition(":")
    if not (port.isascii() and port.isdecimal() and len(port) <= 5 and 0 < int(port) < 65536):
        raise ValueError("HOST:PORT, or :PORT for every address")
    return host.strip("[]"), int(port)


def _name(text: str) -> str:
    if text and not is_dns_label(text):
        raise ValueError("at most 63 lower-case letters, digits and dashes")
    return text


def _lifetime(text: str) -> timedelta:
    if not 6 <= (seconds := duration(text)) <= 87600 * 3600:
        raise ValueError("a duration from 6s to 87600h")
    return timedelta(seconds=seconds)


_FLAGS = (
    Flag(
        "listen", _address, ":9443", "HOST:PORT to serve HTTPS on. Reviews go to /mutate; probes to /healthz, /readyz."
    ),
    Flag("timeout", positive_duration, "5s", "How long a provider may take; at most 80% of the API server's wait."),
    Flag("name", _name, SHIPPED, "The MutatingWebhookConfiguration to keep current, and the certificate's Secret."),
    Flag("namespace", _name, "", "The Secret's. Default: the pod's, else the shipped one, else the kubeconfig's."),
    Flag("certificate-lifetime", _lifetime, "2160h", "Of its own certificates, which it renews when a third is left."),
)


def build_parser() -> Parser:
    parser = Parser(
        "webhook",
        description="A mutating admission webhook. A PV made by hand for an existing disk gets zone and region labels "
        "and node affinity, or is refused with the reason. Install it with deploy/webhook.",
    )
    add = parser.add_argument
    parser.add_cluster_flags()
    add("--csi-address", action="append", default=[], metavar="SOCKET", help="A driver to ask. Can be repeated.")
    add(
        "--provider",
        action="append",
        default=[],
        metavar="NAME",
        help="ec2 (needs boto3 and AWS_REGION), or a plug-in. Can be repeated. Default: all that can start.",
    )
    parser.add_flags(_FLAGS)
    add("--tls-cert-file", type=Path, metavar="FILE", help="Your own certificate (PEM), reloaded when it changes.")
    add("--tls-private-key-file", type=Path, metavar="FILE", help="Its key. The caBundle is then yours to keep.")
    add("--logging-format", choices=("text", "json"), default="text")
    add_topology_flags(parser)
    return parser


def _parse(argv: list[str]) -> argparse.Namespace:
    options = build_parser().parse(argv)
    if bool(options.tls_cert_file) != bool(options.tls_private_key_file):
        raise UsageError("Give both --tls-cert-file and --tls-private-key-file, or neither.")
    return options


async def _namespace(client: Client, name: str, cluster: config.Config) -> str:
    """Outside a pod it joins the shipped installation, if there is one: two Secrets would fight over one caBundle."""
    if own := config.own_namespace(SHIPPED if cluster.namespace == SHIPPED else ""):
        return own
    try:
        installed = await client.get(NAMESPACES, Object, SHIPPED) is not None
    except ApiError as error:
        if error.status != 403:  # An outage must not decide it.
            raise
        installed = False
        with suppress(ApiError):  # The shipped account can read no namespace, but it may ask for its Secret.
            await client.get(SECRETS, Object, name, SHIPPED)
            installed = True
    return SHIPPED if installed else cluster.namespace or "default"


async def _serve(options: argparse.Namespace) -> int:
    policy, tls, name = policy_from(vars(options)), ServerTls(), options.name or SHIPPED
    files = options.tls_cert_file and CertificateFiles(tls, options.tls_cert_file, options.tls_private_key_file)
    cluster = config_from(options)
    plugged = providers.load(options.provider)
    if not plugged and not options.csi_address:
        raise UsageError("Nothing can say where a disk is. Give --csi-address, or set AWS_REGION for EC2.")

    async with AsyncExitStack() as stack:
        client, indexes = await stack.enter_async_context(Client(cluster, fence=None)), Indexes()
        nodes = Informer(client, NODES, Node, node_facts)
        csi_nodes = Informer(client, CSI_NODES, CSINode, lambda found: CSINode(spec=found.spec))
        nodes.listeners.append(indexes.set_node)
        csi_nodes.listeners.append(indexes.set_csi_node)
        sockets = [
            CsiDisks(await stack.enter_async_context(ReadOnlyDriver(address, options.timeout)), address, indexes.zones)
            for address in options.csi_address
        ]
        admission = Admission(sockets, plugged, indexes, (nodes, csi_nodes), policy)
        namespace = "" if files else options.namespace or await _namespace(client, name, cluster)
        own = None if files else OwnCertificate(tls, namespace, options.certificate_lifetime)
        registration = Registration(client, name, admission.drivers, own)

        def identified(*_: object) -> None:
            if (drivers := admission.drivers()) and len(drivers) == 1:  # With several, a map may be another's.
                check_policy(policy, *drivers)
            registration.refresh()

        identified()
        tasks = await stack.enter_async_context(asyncio.TaskGroup())
        for part in filter(None, (nodes, csi_nodes, registration, files)):
            tasks.create_task(part.run())
        for socket in sockets:
            tasks.create_task(socket.run(identified))
        await tls.loaded.wait()
        app = server.application(
            admission, options.timeout, lambda: nodes.synced.is_set() and csi_nodes.synced.is_set()
        )
        host, port = options.listen
        async with server.serving(app, host, port, tls.context):
            return await asyncio.Future[int]()


def main(argv: list[str]) -> int:
    options = _parse(argv)
    logs.configure(style=options.logging_format)
    return lifetime.run(_serve(options))
