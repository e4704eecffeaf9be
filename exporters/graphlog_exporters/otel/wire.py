"""OTLP's protobuf encoding.

Messages that are written one after the other read as one. So the library encodes each attribute once, and an
event is a join of those pieces: several times faster than building its messages.
"""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, ArrayValue, InstrumentationScope, KeyValue
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans, ScopeSpans, Span, Status

from graphlog.values import CUT, clean_text
from graphlog.version import __version__

MAX_EVENT_BYTES = 2 * 2**20
_MAX_SPAN_TEXT = 2000
_MAX_REMEMBERED = 20_000
_MAX_REMEMBERED_BYTES = 400
_NOT_ATTRIBUTES = ("ts", "trace_id", "span_id", "parent_span_id")
# Field numbers, each shifted and marked with its wire type.
_EVENT_TIME, _SPAN_ATTRIBUTE, _SPAN_EVENT = b"\x09", b"\x4a", b"\x5a"
_RESOURCE_SPANS, _SCOPE_SPANS, _SCOPE_SPAN = b"\x0a", b"\x12", b"\x12"
_SCOPE = ScopeSpans(scope=InstrumentationScope(name="graphlog", version=__version__)).SerializeToString()
_SAMPLED = 1

_NOTHING: dict[object, bytes] = {}
_remembered: dict[str, dict[object, bytes]] = {}
_remembered_count = 0
_pack_time = struct.Struct("<Q").pack
_json = msgspec.json.encode


class Parcel(NamedTuple):
    """A finished span, ready to send."""

    resource: bytes
    span: bytes
    events: int
    is_group: bool


def _encoded(message: Any) -> bytes:
    return bytes(message.SerializeToString())


def _nested(field: bytes, message: bytes) -> bytes:
    size = len(message)
    while size > 127:
        field += bytes((size & 127 | 128,))
        size >>= 7
    return field + bytes((size,)) + message


def _value(value: object) -> AnyValue:
    """What is neither a scalar nor a list of one kind of scalar goes as JSON text, which every backend keeps."""
    if isinstance(value, str):
        return AnyValue(string_value=clean_text(value, MAX_EVENT_BYTES))
    if isinstance(value, bool):
        return AnyValue(bool_value=value)
    if isinstance(value, int) and value.bit_length() < 64:
        return AnyValue(int_value=value)
    if isinstance(value, float):
        return AnyValue(double_value=value)
    if isinstance(value, list | tuple) and {*map(type, value)} in (set(), {str}, {int}, {float}, {bool}):
        return AnyValue(array_value=ArrayValue(values=[_value(item) for item in value]))
    return AnyValue() if value is None else AnyValue(string_value=_json(value).decode())


def _attributes(fields: Mapping[str, object]) -> list[KeyValue]:
    return [KeyValue(key=clean_text(key), value=_value(value)) for key, value in fields.items()]


def _piece(key: str, value: Any) -> bytes:
    """One field of a line, as part of an event."""
    message = Span.Event()
    if key == "event":
        message.name = clean_text(value)
    elif type(value) is str and value.isascii():
        message.attributes.add(key=clean_text(key)).value.string_value = value
    else:
        message.attributes.add(key=clean_text(key), value=_value(value))
    return _encoded(message)


def _pieces(fields: Mapping[str, Any]) -> list[bytes]:
    pieces = []
    for key, value in fields.items():
        kind = type(value)
        # JSON keeps 1, 1.0 and True apart, and makes a list or dict hashable.
        known = value if kind is str or kind is int else _json(value)
        if piece := _remembered.get(key, _NOTHING).get(known):
            pieces.append(piece)
        elif key not in _NOT_ATTRIBUTES:
            pieces.append(piece := _piece(key, value))
            _remember(key, known, piece)
    return pieces


def _remember(key: str, known: object, piece: bytes) -> None:
    global _remembered_count
    if len(piece) <= _MAX_REMEMBERED_BYTES:
        if (_remembered_count := _remembered_count + 1) > _MAX_REMEMBERED:
            _remembered.clear()
            _remembered_count = 0
        _remembered.setdefault(key, {})[known] = piece


def _nanoseconds(micros: int) -> int:
    return min(max(micros * 1000, 0), 2**63 - 1)


def event(line: Mapping[str, Any]) -> bytes:
    """A line as a span event, in the form that `span` takes."""
    pieces = _pieces(line)
    pieces.append(_EVENT_TIME + _pack_time(_nanoseconds(line["ts"])))
    message = b"".join(pieces)
    return _nested(_SPAN_EVENT, message if len(message) <= MAX_EVENT_BYTES else _without_largest(pieces))


def _without_largest(pieces: list[bytes]) -> bytes:
    size, left_out = sum(map(len, pieces)), 0
    pieces = sorted(pieces, key=len)
    while size > MAX_EVENT_BYTES:
        size -= len(pieces.pop())
        left_out += 1
    note = _piece(CUT, f"the {left_out} largest fields are only in the JSON log")
    return b"".join(pieces) + note + _encoded(Span.Event(dropped_attributes_count=left_out))


@lru_cache(maxsize=64)
def _id(text: str, size: int) -> bytes:
    """An id that is none, as in a log written by hand, is replaced by one that follows from it."""
    try:
        if len(raw := bytes.fromhex(text)) == size and any(raw):
            return raw
    except ValueError:
        pass
    return hashlib.sha256(text.encode()).digest()[:size]


def span(
    *,
    name: str,
    trace_id: str,
    span_id: str,
    parent_id: str | None,
    times: tuple[int, int],
    attributes: Mapping[str, object],
    events: Iterable[bytes],
    error: str | None = None,
    link: str | None = None,
    trace_state: str = "",
) -> bytes:
    short = {key: clean_text(v, _MAX_SPAN_TEXT) if type(v) is str else v for key, v in attributes.items()}
    message = Span(
        name=clean_text(name, 200),
        trace_id=_id(trace_id, 16),
        span_id=_id(span_id, 8),
        parent_span_id=_id(parent_id, 8) if parent_id else b"",
        trace_state=clean_text(trace_state),
        flags=_SAMPLED,
        kind=Span.SPAN_KIND_INTERNAL,
        start_time_unix_nano=_nanoseconds(times[0]),
        end_time_unix_nano=_nanoseconds(max(times)),
    )
    if error:
        message.status.CopyFrom(Status(code=Status.STATUS_CODE_ERROR, message=clean_text(error)))
    if link and len(parts := link.split("-")) == 4:
        message.links.add(trace_id=_id(parts[1], 16), span_id=_id(parts[2], 8))
    # A span's attribute differs from an event's in its field number alone.
    return b"".join([_encoded(message), *(_SPAN_ATTRIBUTE + piece[1:] for piece in _pieces(short)), *events])


def resource(attributes: Mapping[str, object]) -> bytes:
    return _encoded(ResourceSpans(resource=Resource(attributes=_attributes(attributes))))


def request(parcels: Sequence[Parcel]) -> bytes:
    """An ExportTraceServiceRequest for spans of one resource."""
    spans = b"".join(_nested(_SCOPE_SPAN, parcel.span) for parcel in parcels)
    return _nested(_RESOURCE_SPANS, parcels[0].resource + _nested(_SCOPE_SPANS, _SCOPE + spans))
