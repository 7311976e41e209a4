"""The argparse parser that the sidecar and every subcommand use.

argparse does the parsing. What is added here is how Go programs and kubectl spell flags, since people bring their
command lines from those: one dash or two, underscores for dashes, and switches that may be written as `--flag=false`.
"""

import argparse
from collections.abc import Callable, Iterable, Sequence
from difflib import get_close_matches
from typing import Any, NamedTuple, NoReturn

from provisioner.cli.values import BOOLEANS, boolean
from provisioner.errors import UsageError


class Flag(NamedTuple):
    """`parse` is one of `values`, or like them. A repeatable flag yields a list, and any other its last value."""

    name: str
    parse: Callable[[str], Any]
    default: str
    help: str
    repeatable: bool = False

    @property
    def is_switch(self) -> bool:
        return self.parse is boolean

    def read(self, text: str) -> Any:
        try:
            return self.parse(text)
        except ValueError as expected:
            raise UsageError(f"Invalid value {text[:200]!r} for --{self.name}: expected {expected}.") from None

    def help_line(self) -> str:
        """A flag without a description is left out of the help."""
        if not self.help:
            return argparse.SUPPRESS
        sentences = [self.help]
        if self.repeatable:
            sentences.append("Can be repeated.")
        if self.default:
            sentences.append(f"Default: {self.default}")
        return " ".join(sentences).replace("%", "%%")


class Parser(argparse.ArgumentParser):
    """Every mistake raises UsageError. `command` is empty for the sidecar itself."""

    def __init__(self, command: str, **options: Any) -> None:
        super().__init__(prog=f"csi-provisioner {command}".strip(), **options)
        self._switches: set[str] = set()

    def add_flags(self, flags: Iterable[Flag], title: str | None = None) -> None:
        """With a title, the flags get a section of their own in the help."""
        section = self.add_argument_group(title) if title else self
        for flag in flags:
            if flag.repeatable:
                self._add(section, flag, type=flag.read, action="append", default=[])
            else:
                self._add(section, flag, type=flag.read, default=flag.default)

    def collect_flags(self, flags: Iterable[Flag], title: str, into: str) -> None:
        """Accepts the flags without reading them. They are collected, as `--name=value`, in the list `into`."""
        section = self.add_argument_group(title)
        for flag in flags:
            self._add(section, flag, type=f"--{flag.name}={{}}".format, action="append", default=[], dest=into)

    def add_cluster_flags(self) -> None:
        """kubectl's flags for choosing a cluster and a user. `cli.cluster.config_from` reads them."""
        self.add_argument(
            "--kubeconfig", metavar="FILE", help="Default: KUBECONFIG, ~/.kube/config, or the pod's service account."
        )
        self.add_argument("--context", metavar="NAME", help="The kubeconfig's context, if not its current one.")
        self.add_argument("--as", dest="as_user", metavar="USER", help="A user or service account to impersonate.")

    def parse(self, argv: Sequence[str]) -> argparse.Namespace:
        """Flags and operands may come in any order."""
        arguments, unknown = self.parse_known_intermixed_args(self._respelled(argv))
        # Helm templates leave empty words behind, and Go programs ignore them.
        for word in filter(str.strip, unknown):
            raise UsageError(self._complaint_about(word))
        return arguments

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message[:1].upper()}{message[1:500]}. See `{self.prog} --help`.")

    def switch_value(self, switch: str, following: str) -> str:
        """The value of a switch that is followed by a word such as `true` or `false`."""
        return following

    def _add(self, section: argparse._ActionsContainer, flag: Flag, **how: Any) -> None:
        if flag.is_switch:
            self._switches.add(f"--{flag.name}")
        metavar = "BOOL" if flag.is_switch else "VALUE"
        section.add_argument(f"--{flag.name}", metavar=metavar, help=flag.help_line(), **how)

    def _respelled(self, argv: Sequence[str]) -> list[str]:
        """The same command line, with each flag under its own name and each switch with its value."""
        words: list[str] = []
        for word in argv:
            if words and words[-1] in self._switches and word.lower() in BOOLEANS:
                words[-1] += "=" + self.switch_value(words[-1], word)
            else:
                words.append(self._own_spelling(word))
        return [f"{word}=true" if word in self._switches else word for word in words]

    def _own_spelling(self, word: str) -> str:
        if not word.startswith("-"):
            return word
        name, equals, value = word.lstrip("-").partition("=")
        for spelling in (name, name.replace("_", "-"), name.replace("-", "_")):
            if f"--{spelling}" in self._option_string_actions:
                return f"--{spelling}{equals}{value}"
        return word

    def _complaint_about(self, word: str) -> str:
        if not word.startswith("-"):
            return f"Unexpected argument {word[:200]!r}. See `{self.prog} --help`."
        flag = "--" + word.lstrip("-").partition("=")[0][:200]
        similar = get_close_matches(flag, self._option_string_actions, 1, 0.7)
        advice = f"Did you mean {similar[0]}?" if similar else f"See `{self.prog} --help`."
        return f"Unknown flag {flag}. {advice}"
