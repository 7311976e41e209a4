"""The command csi-mock-driver."""

import argparse
import re
import sys
import textwrap
from argparse import ArgumentTypeError
from pathlib import Path

from grpc import StatusCode

from provisioner.csi import csi_pb2 as csi
from provisioner.errors import UsageError

from ..server import Server, endpoint, serve
from .config import CAPABILITIES, SCOPES, Config, Fault
from .driver import MockDriver
from .registration import Registrar

_UNITS = {"": 1, "Ki": 1 << 10, "Mi": 1 << 20, "Gi": 1 << 30, "Ti": 1 << 40, "Pi": 1 << 50}
_DESCRIPTION = """\
A CSI driver for trying out classes, topology and failures. It needs no storage
system. It makes volumes, snapshots and clones, attaches and modifies volumes,
and reports capacity. Sizes are not enforced.
"""
_EPILOG = f"""\
--pool, --secret and --fault can be repeated. Faults are used in order, so
--fault=CreateVolume:UNAVAILABLE:2:after makes the disk and loses two replies.

A class's parameter `zone`, or `zones` with commas, limits where a volume goes.
Its parameter `scope` says how far the volume reaches. Others have no effect.

  scope      reachable from                   pool
  local      one node                         NODE
  rack       one rack of one zone             ZONE/RACK
  zonal      one zone                         ZONE
  regional   two zones                        both zones'
  segment    one segment, with all its keys   the narrowest of those, or else
                                              its values in key order: A/B

A volume goes to the first preferred, and then requisite, place whose pool has
room. Pools do not nest. A volume without topology is in the pool `default`.

{textwrap.fill(f"The capabilities are {', '.join(sorted(CAPABILITIES))}.", 79)}

It ends on SIGTERM, and exits with 2 if it cannot start.
"""


def _name(text: str) -> str:
    if not re.fullmatch(r"[a-zA-Z0-9]([a-zA-Z0-9.-]{0,61}[a-zA-Z0-9])?", text):
        raise ArgumentTypeError(f"{text!r} is not a driver name. Use a domain name of at most 63 characters")
    return text


def _words(text: str) -> list[str]:
    return [word.strip() for word in text.split(",") if word.strip()]


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,19})([KMGTP]i|)", text)
    if match:
        size = int(match[1]) * _UNITS[match[2]]
        if size < 1 << 63:
            return size
    raise ArgumentTypeError(f"{text!r} is not a size below 8192Pi. Write bytes, or a number such as 512Mi or 10Gi")


def _seconds(text: str) -> float:
    if not (match := re.fullmatch(r"(\d{1,6}(?:\.\d+)?)(ms|s|)", text)):
        raise ArgumentTypeError(f"{text!r} is not a duration. Write one such as 200ms or 1.5s")
    return float(match[1]) / (1000 if match[2] == "ms" else 1)


def _pair(text: str) -> tuple[str, str]:
    key, _, value = text.partition("=")
    if not key or not value:
        raise ArgumentTypeError("write NAME=VALUE")
    return key, value


def _pool(text: str) -> tuple[str, int]:
    name, size = _pair(text)
    return name, _size(size)


def _capabilities(text: str) -> list[str]:
    if unknown := set(_words(text)) - CAPABILITIES:
        raise ArgumentTypeError(f"{min(unknown)!r} is not one of {', '.join(sorted(CAPABILITIES))}")
    return _words(text)


def _fault(text: str) -> Fault:
    methods = {name for service in csi.DESCRIPTOR.services_by_name.values() for name in service.methods_by_name}
    match = re.fullmatch(r"(\w+):(\w+)(?::(\d{1,9}))?(:after)?", text)
    if not match or match[1] not in methods or match[2] not in StatusCode.__members__.keys() - {"OK"}:
        raise ArgumentTypeError(f"{text!r} is not METHOD:CODE[:TIMES][:after], such as CreateVolume:UNAVAILABLE:2")
    method, code, times, after = match.groups()
    return Fault(method, StatusCode[code], times=int(times) if times else None, after=bool(after))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="csi-mock-driver",
        description=_DESCRIPTION,
        epilog=_EPILOG,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--endpoint", required=True, type=endpoint, metavar="unix://PATH", help="the socket to serve on")
    add("--name", type=_name, help=f"the driver's name (default {Config.name})")
    add("--capabilities", type=_capabilities, metavar="A,B", help="the Controller capabilities (default all)")
    add("--no-topology", dest="topology", action="store_false", help="volumes are reachable from everywhere")
    for level in ("zone", "rack", "node"):
        add(f"--{level}-key", metavar="KEY", help=f"default topology.NAME/{level}")
    add("--zones", type=_words, metavar="A,B", help="the zones that exist (default any that a request names)")
    add("--racks", type=_words, metavar="A,B", help="the racks of each zone (default any)")
    add("--scope", choices=SCOPES, help=f"for classes without a scope parameter (default {Config.scope})")
    add("--capacity", type=_size, metavar="SIZE", help="the size of each pool (default 1024Pi)")
    add("--pool", dest="pools", type=_pool, action="append", metavar="NAME=SIZE", help="the size of one pool")
    add("--node-id", metavar="NAME", help=f"this node (default {Config.node_id})")
    add("--node-zone", metavar="ZONE", help="this node's zone (default the first of --zones)")
    add("--node-rack", metavar="RACK", help="this node's rack (default the first of --racks)")
    add("--per-node", action="store_true", help="make volumes on this node only, for the sidecar's --node-deployment")
    add("--node-only", action="store_true", help="serve no Controller, and publish any volume id")
    add("--nodes", type=_words, metavar="A,B", help="other nodes that volumes can attach to; * for any")
    add("--mutable-parameters", type=_words, metavar="A,B", help=f"default {','.join(Config.mutable_parameters)}")
    add(
        "--secret",
        dest="secrets",
        type=_pair,
        action="append",
        metavar="KEY=VALUE",
        help="refuse calls that lack this secret, with UNAUTHENTICATED",
    )
    add("--latency", type=_seconds, metavar="DURATION", help="a delay before each call on volumes or snapshots")
    add(
        "--fault",
        dest="faults",
        type=_fault,
        action="append",
        metavar="METHOD:CODE[:TIMES][:after]",
        help="fail the next TIMES calls, or all; with after, each does its work first",
    )
    add(
        "--state-file",
        type=Path,
        metavar="PATH",
        help="keep the disks in this file across restarts; processes that name one file share their disks",
    )
    add(
        "--data-dir",
        type=Path,
        metavar="PATH",
        help="keep the volumes' files here, which needs the privilege to mount; without it, no files are kept",
    )
    add("--fault-length", type=int, metavar="N", help="give each fault's message a request id, and N characters")
    add(
        "--kubelet-registration-path",
        default=None,
        metavar="PATH",
        help="register with the kubelet, which finds the socket of --endpoint at this path",
    )
    add(
        "--plugin-registration-path",
        type=Path,
        default=Path("/registration"),
        metavar="PATH",
        help="where the kubelet's folder plugins_registry is mounted (default %(default)s)",
    )
    return parser


def main(argv: list[str] | None = None) -> int:
    options = vars(_parser().parse_args(argv))
    socket = options.pop("endpoint")
    socket_for_kubelet = options.pop("kubelet_registration_path")
    registry = options.pop("plugin_registration_path")
    for name in ("pools", "secrets"):
        options[name] = dict(options.get(name, ()))
    try:
        config = Config(**options)
        servers: dict[Path, Server] = {socket: MockDriver(config)}
        if socket_for_kubelet:
            servers[registry / f"{config.name}-reg.sock"] = Registrar(config.name, socket_for_kubelet)
        serve(servers)
    except UsageError as error:
        print(f"csi-mock-driver: {error}", file=sys.stderr)
        return 2
    return 0
