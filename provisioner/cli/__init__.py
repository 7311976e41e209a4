"""Flags, subcommands and wiring: the only package that knows every other."""
