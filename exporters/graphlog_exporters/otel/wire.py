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
_EVENT_TIME, _SPAN_EVENT, _RESOURCE_SPANS, _SCOPE_SPANS, _SCOPE_SPAN = b"\x09", b"\x5a", b"\x0a", b"\x12", b"\x12"
_SCOPE = ScopeSpans(scope=InstrumentationScope(name="graphlog", version=__version__)).SerializeToString()
_SAMPLED = 1

_pieces: dict[tuple[str, type, Any], bytes] = {}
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
    message = Span.Event(name=clean_text(value)) if key == "event" else Span.Event(attributes=_attributes({key: value}))
    return _encoded(message)


def _nanoseconds(micros: int) -> int:
    return min(max(micros * 1000, 0), 2**63 - 1)


def event(line: Mapping[str, Any]) -> bytes:
    """A line as a span event, in the form that `span` takes."""
    pieces = [_EVENT_TIME + _pack_time(_nanoseconds(line["ts"]))]
    for key, value in line.items():
        if key in _NOT_ATTRIBUTES:
            continue
        kind = type(value)
        known = (key, kind, value if kind is str or kind is int else _json(value))
        if (piece := _pieces.get(known)) is None:
            piece = _piece(key, value)
            if len(piece) <= _MAX_REMEMBERED_BYTES:
                if len(_pieces) >= _MAX_REMEMBERED:
                    _pieces.clear()
                _pieces[known] = piece
        pieces.append(piece)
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
    short = {key: clean_text(v, _MAX_SPAN_TEXT) if isinstance(v, str) else v for key, v in attributes.items()}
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
        attributes=_attributes(short),
    )
    if error:
        message.status.CopyFrom(Status(code=Status.STATUS_CODE_ERROR, message=clean_text(error)))
    if link and len(parts := link.split("-")) == 4:
        message.links.add(trace_id=_id(parts[1], 16), span_id=_id(parts[2], 8))
    return _encoded(message) + b"".join(events)


def resource(attributes: Mapping[str, object]) -> bytes:
    return _encoded(ResourceSpans(resource=Resource(attributes=_attributes(attributes))))


def request(parcels: Sequence[Parcel]) -> bytes:
    """An ExportTraceServiceRequest for spans of one resource."""
    spans = b"".join(_nested(_SCOPE_SPAN, parcel.span) for parcel in parcels)
    return _nested(_RESOURCE_SPANS, parcels[0].resource + _nested(_SCOPE_SPANS, _SCOPE + spans))
