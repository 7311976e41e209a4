"""Kubernetes quantities, as whole bytes."""

import math
import re
from fractions import Fraction
from functools import lru_cache

Quantity = str | int | float

MAX_BYTES = 2**63 - 1
_BINARY = ("", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei")
_FACTORS = {suffix: Fraction(1024**power) for power, suffix in enumerate(_BINARY)} | {
    suffix: Fraction(1000) ** power for power, suffix in enumerate(("n", "u", "m", "", *"kMGTPE"), -3)
}
_form = re.compile(r"([+-]?(?:\d{1,40}\.?\d{0,40}|\.\d{1,40}))(?:[eE]([+-]?\d{1,3})|([KMGTPE]i|[numkMGTPE]|))")


@lru_cache(maxsize=256)
def parse_bytes(text: str) -> int:
    """Rounds up, as Kubernetes does. Raises ValueError for anything but a quantity."""
    return math.ceil(parse_number(text))


def parse_number(text: str) -> Fraction:
    """The exact value, for quantities such as the CPU limit 100m."""
    match = _form.fullmatch(text)
    if not match:
        raise ValueError(f"{text[:80]!r} is not a quantity such as 10Gi or 500M")
    number, exponent, suffix = match.groups()
    return Fraction(number) * (Fraction(10) ** int(exponent) if exponent else _FACTORS[suffix])


def size_of(quantity: Quantity | None) -> int:
    """A field's bytes, or 0 if it is left out. What the API server takes and we cannot parse counts as huge."""
    try:
        return 0 if quantity is None else parse_bytes(str(quantity))
    except ValueError:
        return MAX_BYTES


def check_size(quantity: Quantity | None, path: str) -> None:
    """Raises a ValueError that names the field as msgspec's own errors do."""
    try:
        if quantity is not None:
            parse_bytes(str(quantity))
    except ValueError as error:
        raise ValueError(f"{error} - at `$.{path}`") from None


def format_bytes(size: int) -> str:
    """Exact, with the largest binary suffix that divides the size."""
    power = 0
    while size and size % 1024 == 0 and power < len(_BINARY) - 1:
        size, power = size // 1024, power + 1
    return f"{size}{_BINARY[power]}"
