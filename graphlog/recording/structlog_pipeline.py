"""The structlog pipeline behind a user's logger, which ends at the dispatcher."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping, Sequence
from types import SimpleNamespace
from typing import Any, cast

import msgspec
import structlog

from graphlog.format.events import ENVELOPE, KINDS, Event
from graphlog.format.sanitize import sanitize, sanitize_text
from graphlog.format.schema import field_types
from graphlog.recording import dispatcher, spans

_OURS = frozenset(
    {*ENVELOPE, "trace_id", "span_id", "parent_span_id", "compile_id", "level", "logger"}
)
_BOUND_LOGGER = structlog.make_filtering_bound_logger(0)


def _fits(name: str, value: object) -> bool:
    """A field has one type everywhere, so a user's field may share a declared name only with its
    type.
    """
    if name not in field_types():
        return True
    try:
        msgspec.convert(value, field_types()[name])
    except msgspec.ValidationError:
        return False
    return name not in _OURS


def structlog_logger(
    name: str, artifact: str, context: Mapping[str, Any], processors: Sequence[Any]
) -> Any:
    def emit(logger: object, level: str, fields: MutableMapping[str, Any]) -> Any:
        if not isinstance(fields, MutableMapping):
            raise TypeError(
                "a logger's processors must return the event dict, so leave out any renderer"
            )
        fields = structlog.processors.format_exc_info(logger, level, fields)
        title = str(sanitize(fields.pop("event")))
        line = {
            "event": f"{title}_" if title in KINDS else title,
            "level": level,
            "logger": sanitize_text(name),
        }
        for key, raw in fields.items():
            key, value = sanitize_text(key), sanitize(raw)
            # A processor may add what the line has.
            if key not in ("level", "logger") or value != line[key]:
                line[key if _fits(key, value) else f"{key}_"] = value
        dispatcher.emit(
            [dispatcher.with_compile_id(cast(Event, line))], spans.current.span, artifact
        )
        raise structlog.DropEvent

    # Built directly: wrap_logger would fill the gaps from the application's own structlog
    # configuration.
    chain = [structlog.contextvars.merge_contextvars, *processors, emit]
    return cast(Any, _BOUND_LOGGER)(SimpleNamespace(name=name), chain, dict(context))
