"""Kubernetes' rules for names and labels."""

import re

_DNS_LABEL = r"[a-z0-9](?:[-a-z0-9]*[a-z0-9])?"
_dns_label = re.compile(_DNS_LABEL)
_dns_subdomain = re.compile(rf"{_DNS_LABEL}(?:\.{_DNS_LABEL})*")
_label_part = re.compile(r"[A-Za-z0-9](?:[-A-Za-z0-9_.]*[A-Za-z0-9])?")


def is_dns_label(text: str) -> bool:
    return len(text) <= 63 and _dns_label.fullmatch(text) is not None


def is_dns_subdomain(text: str) -> bool:
    return len(text) <= 253 and _dns_subdomain.fullmatch(text) is not None


def is_label_value(text: str) -> bool:
    return not text or (len(text) <= 63 and _label_part.fullmatch(text) is not None)


def is_label_key(text: str) -> bool:
    prefix, slash, name = text.rpartition("/")
    return bool(name) and is_label_value(name) and (not slash or is_dns_subdomain(prefix))


def lease_name(owner: str) -> str:
    """The name of the Lease on which the Go sidecars elect a leader for this driver."""
    name = re.sub(r"[^a-zA-Z0-9-]", "-", owner.lower())
    return name + "X" if name.endswith("-") else name
