"""The types of flags' values. Each takes the text, and raises ValueError with a description of what it expected."""

import math
import re
from collections.abc import Callable
from contextlib import suppress

import durationpy

from provisioner.kube.api.selectors import parse_selector
from provisioner.kube.api.types import Expression

# The spellings of Go's strconv.ParseBool.
BOOLEANS = {"1": True, "t": True, "true": True, "0": False, "f": False, "false": False}
_LARGEST_INTEGER = 2**31 - 1


def boolean(text: str) -> bool:
    if text.lower() not in BOOLEANS:
        raise ValueError("true or false")
    return BOOLEANS[text.lower()]


def duration(text: str) -> float:
    """A duration as Go writes it, in seconds."""
    with suppress(durationpy.DurationError):
        seconds: float = durationpy.from_str(text).total_seconds()
        if seconds >= 0:
            return seconds
    raise ValueError("a duration with a unit, such as 500ms, 30s or 1m50s")


def positive_duration(text: str) -> float:
    seconds = duration(text)
    if not seconds:
        raise ValueError("a duration above zero")
    return seconds


def number(text: str) -> float:
    with suppress(ValueError):
        if math.isfinite(float(text)):
            return float(text)
    raise ValueError("a number")


def integer(least: int, most: int = _LARGEST_INTEGER) -> Callable[[str], int]:
    upper_end = f"to {most}" if most < _LARGEST_INTEGER else "up"

    def parse(text: str) -> int:
        with suppress(ValueError):
            if least <= int(text) <= most:
                return int(text)
        raise ValueError(f"a whole number from {least} {upper_end}")

    return parse


def one_of(*words: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in words:
            raise ValueError(" or ".join(words))
        return text

    return parse


def address(text: str) -> tuple[str, int]:
    """A host, empty for all, and a port."""
    host, colon, port = text.rpartition(":")
    if not (colon and re.fullmatch(r"[0-9]{1,5}", port) and int(port) < 65536):
        raise ValueError("HOST:PORT, or :PORT for every address")
    return host.strip("[]"), int(port)


def label_selector(text: str) -> tuple[Expression, ...]:
    try:
        return parse_selector(text)
    except ValueError as error:
        raise ValueError(f"a label selector as kubectl takes it; {error}") from None
