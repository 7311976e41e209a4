"""The console on which the commands that change PVs print. Lines are never wrapped, so commands can be copied."""

from rich.console import Console


def plain_console(*, stderr: bool) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)
