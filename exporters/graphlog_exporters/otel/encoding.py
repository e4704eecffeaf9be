"""Encodes spans as OTLP protobuf messages.

Protobuf reads concatenated messages as one merged message. So each distinct attribute is encoded
once and cached, and an event is a concatenation of its encoded attributes. That is several times
faster than building message objects.
"""

from __future__ import annotations

import hashlib
import struct
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
from opentelemetry.proto.common.v1.common_pb2 import (
    AnyValue,
    ArrayValue,
    InstrumentationScope,
    KeyValue,
)
from opentelemetry.proto.resource.v1.resource_pb2 import Resource
from opentelemetry.proto.trace.v1.trace_pb2 import ResourceSpans, ScopeSpans, Span, Status

from graphlog.format.sanitize import CUT, sanitize_text
from graphlog.version import __version__

MAX_EVENT_BYTES = 2 * 2**20
_MAX_SPAN_ATTRIBUTE_LENGTH = 2000
_MAX_CACHED_FIELDS = 20_000
_MAX_CACHED_BYTES = 400
_NOT_ATTRIBUTES = frozenset({"ts", "trace_id", "span_id", "parent_span_id"})
# Protobuf tags: a field's number shifted left by three bits, plus its wire type.
_EVENT_TIME_TAG, _SPAN_ATTRIBUTE_TAG, _SPAN_EVENT_TAG = b"\x09", b"\x4a", b"\x5a"
_RESOURCE_SPANS_TAG, _SCOPE_SPANS_TAG, _SPAN_TAG = b"\x0a", b"\x12", b"\x12"
_SCOPE = ScopeSpans(
    scope=InstrumentationScope(name="graphlog", version=__version__)
).SerializeToString()
_SAMPLED = 1


class EncodedSpan(NamedTuple):
    """A finished span, ready to send."""

    resource: bytes  # a ResourceSpans message that holds only the resource
    data: bytes  # a Span message
    event_count: int
    is_group: bool


class _FieldCache:
    """Encodes the fields of a line, and remembers the short ones.

    `functools.lru_cache` here is a quarter slower.
    """

    def __init__(self) -> None:
        self._by_key: defaultdict[str, dict[object, bytes]] = defaultdict(dict)
        self._size = 0

    def encode(self, fields: Mapping[str, Any]) -> list[bytes]:
        encoded, by_key = [], self._by_key
        for key, value in fields.items():
            kind = type(value)
            # JSON makes a list or a dict hashable, and keeps 1.0 and True apart from 1.
            hashable = value if kind is str or kind is int else msgspec.json.encode(value)
            if field := by_key[key].get(hashable):
                encoded.append(field)
            elif key not in _NOT_ATTRIBUTES:
                encoded.append(field := _encode_field(key, value))
                self._add(key, hashable, field)
        return encoded

    def _add(self, key: str, hashable: object, field: bytes) -> None:
        self._size += 1
        if self._size > _MAX_CACHED_FIELDS:
            self._by_key.clear()
            self._size = 0
        if len(field) <= _MAX_CACHED_BYTES:
            self._by_key[key][hashable] = field


_encode_fields = _FieldCache().encode


def encode_event(line: Mapping[str, Any]) -> bytes:
    """A line as a span event, in the form that `encode_span` takes."""
    fields = _encode_fields(line)
    fields.append(_EVENT_TIME_TAG + struct.pack("<Q", _nanoseconds(line["ts"])))
    message = b"".join(fields)
    return _embed(
        _SPAN_EVENT_TAG, message if len(message) <= MAX_EVENT_BYTES else _without_largest(fields)
    )


def encode_span(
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
    message = Span(
        name=sanitize_text(name, 200),
        trace_id=_id_bytes(trace_id, 16),
        span_id=_id_bytes(span_id, 8),
        parent_span_id=_id_bytes(parent_id, 8) if parent_id else b"",
        trace_state=sanitize_text(trace_state),
        flags=_SAMPLED,
        kind=Span.SPAN_KIND_INTERNAL,
        start_time_unix_nano=_nanoseconds(times[0]),
        end_time_unix_nano=_nanoseconds(max(times)),
    )
    if error:
        message.status.CopyFrom(Status(code=Status.STATUS_CODE_ERROR, message=sanitize_text(error)))
    if link and len(parts := link.split("-")) == 4:
        message.links.add(trace_id=_id_bytes(parts[1], 16), span_id=_id_bytes(parts[2], 8))
    shortened = {
        key: sanitize_text(value, _MAX_SPAN_ATTRIBUTE_LENGTH) if type(value) is str else value
        for key, value in attributes.items()
    }
    # A span's attribute differs from an event's only in its tag, which is the first byte.
    fields = [_SPAN_ATTRIBUTE_TAG + field[1:] for field in _encode_fields(shortened)]
    return b"".join([_serialize(message), *fields, *events])


def encode_resource(attributes: Mapping[str, object]) -> bytes:
    pairs = [
        KeyValue(key=sanitize_text(key), value=_any_value(value))
        for key, value in attributes.items()
    ]
    return _serialize(ResourceSpans(resource=Resource(attributes=pairs)))


def encode_request(spans: Sequence[EncodedSpan]) -> bytes:
    """An ExportTraceServiceRequest. All the spans must have the same resource."""
    scope_spans = _SCOPE + b"".join(_embed(_SPAN_TAG, span.data) for span in spans)
    return _embed(_RESOURCE_SPANS_TAG, spans[0].resource + _embed(_SCOPE_SPANS_TAG, scope_spans))


def _encode_field(key: str, value: Any) -> bytes:
    """One field of a line, as a Span.Event message that holds nothing else."""
    message = Span.Event()
    if key == "event":
        message.name = sanitize_text(value)
    elif type(value) is str and value.isascii():
        message.attributes.add(key=sanitize_text(key)).value.string_value = value
    else:
        message.attributes.add(key=sanitize_text(key), value=_any_value(value))
    return _serialize(message)


def _any_value(value: object) -> AnyValue:
    """Anything but a scalar or a list of one type of scalar is sent as JSON text, which every
    backend keeps.
    """
    if isinstance(value, str):
        return AnyValue(string_value=sanitize_text(value, MAX_EVENT_BYTES))
    if isinstance(value, bool):
        return AnyValue(bool_value=value)
    if isinstance(value, int) and value.bit_length() < 64:
        return AnyValue(int_value=value)
    if isinstance(value, float):
        return AnyValue(double_value=value)
    if isinstance(value, list | tuple) and {*map(type, value)} in (
        set(),
        {str},
        {int},
        {float},
        {bool},
    ):
        return AnyValue(array_value=ArrayValue(values=[_any_value(item) for item in value]))
    return (
        AnyValue() if value is None else AnyValue(string_value=msgspec.json.encode(value).decode())
    )


def _without_largest(fields: list[bytes]) -> bytes:
    size, left_out = sum(map(len, fields)), 0
    fields = sorted(fields, key=len)
    while size > MAX_EVENT_BYTES:
        size -= len(fields.pop())
        left_out += 1
    note = _encode_field(CUT, f"the {left_out} largest fields are only in the JSON log")
    return b"".join(fields) + note + _serialize(Span.Event(dropped_attributes_count=left_out))


@lru_cache(maxsize=64)
def _id_bytes(text: str, size: int) -> bytes:
    """An invalid id, as a log written by hand may have, is replaced by its hash."""
    try:
        if len(raw := bytes.fromhex(text)) == size and any(raw):
            return raw
    except ValueError:
        pass
    return hashlib.sha256(text.encode()).digest()[:size]


def _nanoseconds(microseconds: int) -> int:
    return min(max(microseconds * 1000, 0), 2**63 - 1)


def _serialize(message: Any) -> bytes:
    return bytes(message.SerializeToString())


def _embed(tag: bytes, message: bytes) -> bytes:
    """An encoded message as a field of another: the tag, the length as a varint, and the
    message.
    """
    size = len(message)
    while size > 127:
        tag += bytes((size & 127 | 128,))
        size >>= 7
    return tag + bytes((size,)) + message
