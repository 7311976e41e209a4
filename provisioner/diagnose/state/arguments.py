"""A container's arguments, with `$(VARIABLE)` expanded as the kubelet does."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from provisioner.diagnose.state.manifests import Container

_REFERENCE = re.compile(r"\$\$|\$\(([^()]+)\)")

# A variable's value, or None if only the running pod knows it.
Environment = Mapping[str, str | None]


class Arguments(NamedTuple):
    known: tuple[str, ...]
    unknown: tuple[str, ...]  # Those whose value is known only inside the pod, as they are written.


def arguments_of(container: Container, namespace: str) -> Arguments:
    words = (*container.command[1:], *container.args)
    if container.runs_in_shell:
        return Arguments(known=(), unknown=words)
    environment = _environment_of(container, namespace)
    known: list[str] = []
    unknown = []
    for word in words:
        expanded = _expand(word, container, environment)
        is_value_of_last_flag = not word.startswith("-") and known and "=" not in known[-1]
        if expanded is not None:
            known.append(expanded)
        elif is_value_of_last_flag:
            unknown.append(f"{known.pop()} {word}")
        else:
            unknown.append(word)
    return Arguments(tuple(known), tuple(unknown))


def _environment_of(container: Container, namespace: str) -> Environment:
    environment: dict[str, str | None] = {}
    for variable in container.env:
        if not variable.value_from:
            environment[variable.name] = _expand(variable.value, container, environment)
            continue
        field = variable.value_from.get("fieldRef")
        is_own_namespace = isinstance(field, dict) and field.get("fieldPath") == "metadata.namespace"
        environment[variable.name] = namespace if is_own_namespace else None
    return environment


def _expand(word: str, container: Container, environment: Environment) -> str | None:
    """None if the word uses a variable that only the pod knows. An undefined one stays as it is written."""
    for name in filter(None, _REFERENCE.findall(word)):
        may_come_from_env_from = name not in environment and container.env_from
        if may_come_from_env_from or environment.get(name, "") is None:
            return None

    def substitute(reference: re.Match[str]) -> str:
        return "$" if reference[0] == "$$" else environment.get(reference[1], reference[0]) or ""

    return _REFERENCE.sub(substitute, word)
