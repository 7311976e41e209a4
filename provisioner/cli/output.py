"""Standard output, for the commands that print results."""

import os
import sys

import msgspec


def print_document(document: object, style: str) -> None:
    """Prints structs, mappings and lists as `json` or as `yaml`, always in UTF-8."""
    if style == "yaml":
        sys.stdout.buffer.write(msgspec.yaml.encode(document, enc_hook=dict))
    else:
        sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(document, enc_hook=dict)) + b"\n")


def discard_output() -> None:
    """For when the reader has left, as `head` does. Python would otherwise complain while it flushes at exit."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
