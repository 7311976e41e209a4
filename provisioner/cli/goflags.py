"""Command lines as Go programs read them."""

import re
from collections.abc import Callable, Iterable, Sequence
from difflib import get_close_matches
from typing import Any, NamedTuple

from provisioner.errors import UsageError

_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_PART = rf"(\d+\.?\d*|\.\d+)({'|'.join(_SECONDS)})"


class Flag(NamedTuple):
    """`parse` raises ValueError with what it expected. A flag that `adds_up` yields a list, else its last value."""

    name: str
    parse: Callable[[str], Any]
    default: str
    help: str
    adds_up: bool = False

    @property
    def attribute(self) -> str:
        return self.name.replace("-", "_")

    def read(self, text: str) -> Any:
        try:
            return self.parse(text)
        except ValueError as error:
            raise UsageError(f"Invalid value {text[:200]!r} for --{self.name}: expected {error}.") from None


def boolean(text: str) -> bool:
    if text in ("1", "t", "T", "true", "True", "TRUE"):
        return True
    if text in ("0", "f", "F", "false", "False", "FALSE"):
        return False
    raise ValueError("true or false")


def duration(text: str) -> float:
    """Seconds."""
    if text != "0" and (len(text) > 40 or not re.fullmatch(rf"\+?(?:{_PART})+", text)):
        raise ValueError("a duration with a unit, such as 500ms, 30s or 1m50s")
    return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_PART, text))


def positive_duration(text: str) -> float:
    if seconds := duration(text):
        return seconds
    raise ValueError("a duration above zero")


def number(text: str) -> float:
    if not re.fullmatch(r"[+-]?(\d{1,15}\.?\d*|\.\d+)([eE][+-]?\d)?", text):
        raise ValueError("a number")
    return float(text)


def integer(least: int, most: int = 2**31 - 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"[+-]?\d{1,12}", text) or not least <= int(text) <= most:
            raise ValueError(f"a whole number from {least}" + (f" to {most}" if most < 2**31 - 1 else " up"))
        return int(text)

    return parse


def one_of(*words: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in words:
            raise ValueError(" or ".join(words))
        return text

    return parse


def parse(flags: Iterable[Flag], argv: Sequence[str]) -> dict[str, Any]:
    """Every flag's value, by its attribute name."""
    known = {flag.name: flag for flag in flags}
    values: dict[str, Any] = {f.attribute: [] if f.adds_up else f.parse(f.default) for f in known.values()}
    words = iter(argv)
    previous: Flag | None = None
    for word in words:
        bare = previous is not None and previous.parse is boolean
        # Go ignores every stray word. We do where that changes no meaning: templates leave empty ones behind.
        if word.strip() in ("", "--") or (bare and word.lower() == "true"):
            continue
        if not word.startswith("-"):
            hint = f"Write --{previous.name}={word}." if previous and bare else "See --help."
            raise UsageError(f"Unexpected argument {word[:200]!r}. {hint}")
        name, equals, text = word.removeprefix("-").removeprefix("-").partition("=")
        if re.fullmatch(r"v\d+", name):
            name, equals, text = "v", "=", name[1:]
        flag = known.get(name) or known.get(name.replace("_", "-")) or known.get(name.replace("-", "_"))
        if flag is None:
            close = get_close_matches(name[:100], known, 1)
            raise UsageError(
                f"Unknown flag --{name[:200]}. " + (f"Did you mean --{close[0]}?" if close else "See --help.")
            )
        if not equals:
            following = "true" if flag.parse is boolean else next(words, None)
            if following is None:
                raise UsageError(f"The flag --{name} needs a value.")
            text = following
        value = flag.read(text)
        values[flag.attribute] = [*values[flag.attribute], value] if flag.adds_up else value
        previous = None if equals else flag
    return values
