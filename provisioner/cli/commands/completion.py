"""`csi-provisioner completion`: shell completion of commands and flags, by argcomplete."""

import argparse

from argcomplete import autocomplete, shellcode

from provisioner.cli.main import SUBCOMMANDS, module_of
from provisioner.cli.parser import Parser


def build_parser() -> Parser:
    parser = Parser(
        "completion",
        usage="%(prog)s SHELL",
        description="Prints the script that completes commands and flags in your shell.",
        epilog='For bash or zsh, put this into its start-up file: eval "$(csi-provisioner completion bash)"',
    )
    parser.add_argument("shell", choices=("bash", "zsh", "fish", "powershell"))
    parser.add_example("Print the script for bash.", "bash")
    parser.add_example("Print the one for fish, which reads it from ~/.config/fish/completions.", "fish")
    return parser


def main(argv: list[str]) -> int:
    print(shellcode(["csi-provisioner"], shell=build_parser().parse(argv).shell))
    return 0


def complete() -> None:
    """Answers the shell, which has put the command line into the environment, and ends the process."""
    parser = argparse.ArgumentParser("csi-provisioner")
    commands = parser.add_subparsers()
    for name, purpose in SUBCOMMANDS.items():
        commands.add_parser(name, help=purpose, parents=[module_of(name).build_parser()], add_help=False)
    autocomplete(parser)
