"""What move, rebind and upgrade-volumes share: how they name objects, and how they run."""

import argparse
import sys
from collections.abc import Coroutine, Sequence
from typing import Any, NamedTuple

from provisioner import logs
from provisioner.cli import common, lifetime
from provisioner.cli.parser import Parser
from provisioner.errors import Refusal, UsageError
from provisioner.kube.config import Config

_SPELLINGS = {"PersistentVolumeClaim": ("pvc",), "StatefulSet": ("sts",), "PersistentVolume": ("pv",)}


class Named(NamedTuple):
    claims: list[str]
    stateful_sets: list[str]
    volumes: list[str]


def add_scope_flags(parser: Parser, about_namespace: str) -> None:
    parser.add_argument("-n", "--namespace", metavar="NAME", help=about_namespace)
    parser.add_argument("-A", "--all-namespaces", action="store_true", help="Look at the claims of every namespace.")
    parser.add_cluster_flags()


def objects_named(words: Sequence[str], usage: str) -> Named:
    """Each word is KIND/NAME. As with kubectl, one kind may also stand before several names."""
    words = [word for word in words if word.strip()]
    if len(words) > 1 and not any("/" in word for word in words):
        words = [f"{words[0]}/{name}" for name in words[1:]]
    objects = [common.object_named([word], _SPELLINGS, usage) for word in words]
    return Named(*([name for kind, name in objects if kind == wanted] for wanted in _SPELLINGS))


def namespace_of(options: argparse.Namespace, config: Config) -> str:
    """The namespace of the objects that are named."""
    if getattr(options, "all_namespaces", False):
        raise UsageError("An object that is named is in one namespace. Give -n NAME in place of -A.")
    return str(options.namespace or config.namespace or "default")


def run(main: Coroutine[Any, Any, int]) -> int:
    """A refusal of the whole command, as when another one is at work, has the exit status 1."""
    logs.configure()
    try:
        return lifetime.run(main, stopped=143)
    except Refusal as refusal:
        print(f"csi-provisioner: {refusal}", file=sys.stderr)
        return 1
