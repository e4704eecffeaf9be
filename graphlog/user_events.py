"""The structlog pipeline behind a user's logger, which ends at the hub."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping
from typing import Any, cast

import msgspec
import structlog

from graphlog import hub, spans
from graphlog.events import ENVELOPE, KINDS, Event
from graphlog.schema import field_types
from graphlog.values import clean, clean_text

_OURS = frozenset({*ENVELOPE, "trace_id", "span_id", "parent_span_id", "compile_id", "level", "logger"})
_BOUND_LOGGER = structlog.make_filtering_bound_logger(0)


def _fits(name: str, value: object) -> bool:
    """A field has one type everywhere, so a user's field may share a declared name only with its type."""
    if name not in field_types():
        return True
    try:
        msgspec.convert(value, field_types()[name])
    except msgspec.ValidationError:
        return False
    return name not in _OURS


def structlog_logger(name: str, artifact: str, context: Mapping[str, Any]) -> Any:
    def emit(_: object, level: str, fields: MutableMapping[str, Any]) -> Any:
        title = str(clean(fields.pop("event")))
        line = {"event": f"{title}_" if title in KINDS else title, "level": level, "logger": clean_text(name)}
        for key, raw in fields.items():
            key, value = clean_text(key), clean(raw)
            line[key if _fits(key, value) else f"{key}_"] = value
        hub.emit([hub.in_compile(cast(Event, line))], spans.current.span, artifact)
        raise structlog.DropEvent

    # Built directly: wrap_logger would fill the gaps from the application's own structlog configuration.
    processors = [structlog.contextvars.merge_contextvars, structlog.processors.format_exc_info, emit]
    return cast(Any, _BOUND_LOGGER)(None, processors, dict(context))
