"""From the API server's JSON to our types. A `shape` is a msgspec type, and only its fields are decoded."""

import logging
from collections.abc import Callable
from functools import cache
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Raw, Struct

from provisioner.kube.api.resources import Resource
from provisioner.kube.errors import ApiError, NoAnswer, api_error

T = TypeVar("T")
log = logging.getLogger(__name__)


class _Status(Struct):
    code: int = 0
    message: str = ""


class _ListMeta(Struct, rename={"version": "resourceVersion", "token": "continue"}):
    version: str = ""
    token: str = ""


class ListPage(Struct, Generic[T]):
    metadata: _ListMeta
    items: list[T] | None = None


class Change(Struct, Generic[T], gc=False):
    type: str
    object: T


def _new_decoder(shape: Any, within: Any = None) -> Callable[[bytes | Raw], Any]:
    return msgspec.json.Decoder(within[shape] if within else shape).decode


_decoder: Callable[..., Callable[[bytes | Raw], Any]] = cache(_new_decoder)


def decode(verb: str, resource: Resource, shape: type[T], body: bytes) -> T:
    try:
        decoded: T = _decoder(shape)(body)
    except msgspec.DecodeError as error:
        raise NoAnswer(verb, resource, 0, f"the answer cannot be read: {error}") from None
    return decoded


def decode_refusal(verb: str, resource: Resource, status: int, body: bytes, namespace: str) -> ApiError:
    try:
        detail = _decoder(_Status)(body).message
    except msgspec.DecodeError:  # A proxy or a load balancer has answered.
        detail = body[:200].decode(errors="replace").strip()
    return api_error(verb, resource, status, detail, namespace)


def decode_page(resource: Resource, shape: type[T], body: bytes) -> ListPage[T]:
    """An object that does not fit the shape is left out, with a warning."""
    try:
        page: ListPage[T] = _decoder(shape, ListPage)(body)
    except msgspec.DecodeError:
        raw_page = decode("list", resource, ListPage[Raw], body)
        items = [item for raw in raw_page.items or () for item in _readable(resource, shape, raw)]
        return ListPage(raw_page.metadata, items)
    return page


def decode_changes(resource: Resource, shape: type[T], lines: list[bytes], namespace: str) -> list[Change[T]]:
    """Raises the error that a watch's ERROR event carries. An object that does not fit the shape is left out."""
    decode_change = _decoder(shape, Change)
    changes: list[Change[T]] = []
    for line in lines:
        try:
            change = decode_change(line)
        except msgspec.DecodeError:
            change = None
        if change and change.type != "ERROR":
            changes.append(change)
            continue
        odd = decode("watch", resource, Change[Raw], line)
        if odd.type == "ERROR":
            status = decode("watch", resource, _Status, bytes(odd.object))
            raise api_error("watch", resource, status.code, status.message, namespace)
        changes += [Change(odd.type, item) for item in _readable(resource, shape, odd.object)]
    return changes


def _readable(resource: Resource, shape: type[T], raw: Raw) -> list[T]:
    try:
        return [_decoder(shape)(raw)]
    except msgspec.ValidationError as error:
        name = _decoder(dict[str, Any])(raw).get("metadata", {}).get("name")
        log.warning("Skipping %s %s, which cannot be read: %s", resource.kind, name, error)
        return []
