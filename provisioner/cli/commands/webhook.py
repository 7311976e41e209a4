"""`csi-provisioner webhook`: gives hand-made PVs the topology of their disks."""

import argparse
from datetime import timedelta
from pathlib import Path

from provisioner import logs
from provisioner.cli import lifetime
from provisioner.cli.cluster import config_from
from provisioner.cli.parser import Flag, Parser
from provisioner.cli.topology_flags import add_topology_flags, policy_from
from provisioner.cli.values import address, duration, positive_duration
from provisioner.errors import UsageError
from provisioner.kube.api.names import is_dns_label
from provisioner.labelling.webhook.service import SHIPPED, WebhookSettings, serve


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
        "listen", address, ":9443", "HOST:PORT to serve HTTPS on. Reviews go to /mutate; probes to /healthz, /readyz."
    ),
    Flag("timeout", positive_duration, "5s", "How long a provider may take; at most 80% of the API server's wait."),
    Flag("name", _name, SHIPPED, "The MutatingWebhookConfiguration to keep current, and the certificate's Secret."),
    Flag(
        "namespace", _name, "", "The Secret's namespace. Default: the pod's, else the shipped one, else the context's."
    ),
    Flag(
        "certificate-lifetime",
        _lifetime,
        "2160h",
        "How long its own certificates last. It renews them when a third is left.",
    ),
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
    add("--tls-private-key-file", type=Path, metavar="FILE", help="Its key. You then maintain the caBundle yourself.")
    add("--logging-format", choices=("text", "json"), default="text")
    add_topology_flags(parser)
    parser.add_example("Ask a CSI driver where each disk is.", "--csi-address=/csi/csi.sock")
    parser.add_example(
        "Ask EC2, and serve a certificate of your own.",
        "--provider=ec2 --tls-cert-file=tls.crt --tls-private-key-file=tls.key",
    )
    return parser


def _settings(options: argparse.Namespace) -> WebhookSettings:
    files = (options.tls_cert_file, options.tls_private_key_file)
    if any(files) and not all(files):
        raise UsageError("Give both --tls-cert-file and --tls-private-key-file, or neither.")
    host, port = options.listen
    return WebhookSettings(
        host=host,
        port=port,
        timeout=options.timeout,
        name=options.name or SHIPPED,
        namespace=options.namespace,
        csi_addresses=options.csi_address,
        provider_names=options.provider,
        certificate_lifetime=options.certificate_lifetime,
        certificate_files=files if all(files) else None,
        policy=policy_from(vars(options)),
    )


def main(argv: list[str]) -> int:
    options = build_parser().parse(argv)
    settings = _settings(options)
    logs.configure(style=options.logging_format)
    return lifetime.run(serve(settings, config_from(options)))
