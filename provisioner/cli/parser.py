"""The argparse parser that the sidecar and every subcommand use.

argparse does the parsing. What is added here is how Go programs and kubectl spell flags, since people bring their
command lines from those: one dash or two, underscores for dashes, and switches that may be written as `--flag=false`.
"""

import argparse
from collections.abc import Callable, Iterable, Sequence
from difflib import get_close_matches
from typing import Any, NamedTuple, NoReturn

from provisioner.cli.help_text import SWITCH_VALUE, Example, example_list, flag_list, paragraph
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
        defaults: dict[str, Any] = {"usage": "%(prog)s [FLAGS]", "allow_abbrev": False}
        super().__init__(prog=f"csi-provisioner {command}".strip(), **(defaults | options))
        self.examples: list[Example] = []
        self._switches: set[str] = set()
        # Flags that many commands share are not listed in the help. One sentence stands for each set of them.
        self._shared_flags: list[argparse.Action] = []
        self._about_shared_flags: list[str] = []

    def add_example(self, purpose: str, arguments: str) -> None:
        """Each subcommand has two. `arguments` are what follows the command's name."""
        self.examples.append(Example(purpose, f"{self.prog} {arguments}".strip()))

    def add_flags(self, flags: Iterable[Flag], summary: str = "") -> None:
        """With a summary, the help has that sentence in place of the flags."""
        added = [
            self._add(flag, type=flag.read, action="append", default=[])
            if flag.repeatable
            else self._add(flag, type=flag.read, default=flag.default)
            for flag in flags
        ]
        if summary:
            self._summarise(added, summary)

    def collect_sidecar_flags(self, flags: Iterable[Flag], into: str) -> None:
        """Accepts the flags without reading them. They are collected, as `--name=value`, in the list `into`."""
        added = [
            self._add(flag, type=f"--{flag.name}={{}}".format, action="append", default=[], dest=into) for flag in flags
        ]
        self._summarise(added, "It also takes the sidecar's flags, which `csi-provisioner --help` lists.")

    def add_cluster_flags(self) -> None:
        """kubectl's flags for choosing a cluster and a user. `cli.cluster.config_from` reads them."""
        added = [
            self.add_argument("--kubeconfig"),
            self.add_argument("--context"),
            self.add_argument("--as", dest="as_user"),
        ]
        self._summarise(added, "As with kubectl, --kubeconfig, --context and --as choose the cluster and the user.")

    def format_help(self) -> str:
        own_flags = [action for action in self._actions if action not in self._shared_flags]
        sections = [
            self.format_usage().rstrip(),
            paragraph(self.description or ""),
            example_list(self.examples),
            flag_list(own_flags),
            paragraph(" ".join(self._about_shared_flags)),
            paragraph(self.epilog or ""),
        ]
        return "\n\n".join(filter(None, sections)) + "\n"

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

    def _add(self, flag: Flag, **how: Any) -> argparse.Action:
        if flag.is_switch:
            self._switches.add(f"--{flag.name}")
        metavar = SWITCH_VALUE if flag.is_switch else "VALUE"
        return self.add_argument(f"--{flag.name}", metavar=metavar, help=flag.help_line(), **how)

    def _summarise(self, flags: list[argparse.Action], sentence: str) -> None:
        self._shared_flags += flags
        self._about_shared_flags.append(sentence)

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
        flag = word.partition("=")[0][:200]
        similar = get_close_matches("--" + flag.lstrip("-"), self._option_string_actions, 1, 0.7)
        advice = f"Did you mean {similar[0]}?" if similar else f"See `{self.prog} --help`."
        return f"Unknown flag {flag}. {advice}"
