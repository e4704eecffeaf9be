"""The JSON Schema of a log line, derived from the declarations in `events`."""

from __future__ import annotations

from functools import cache
from typing import Any, get_args, get_type_hints

import msgspec

from graphlog.format.events import ENVELOPE, FORMAT_VERSION, KINDS, Event


@cache
def field_types() -> dict[str, Any]:
    return get_type_hints(Event)


def field_descriptions() -> dict[str, str]:
    return {
        name: get_args(hint)[1] for name, hint in get_type_hints(Event, include_extras=True).items()
    }


def json_schema() -> dict[str, Any]:
    definitions = msgspec.json.schema(Event)["$defs"]
    properties = definitions.pop("Event")["properties"]
    described = {
        name: {**properties[name], "description": text}
        for name, text in field_descriptions().items()
    }
    described["v"]["const"] = FORMAT_VERSION
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "A line of a graphlog log",
        "type": "object",
        "required": list(ENVELOPE),
        "properties": described,
        "allOf": [
            {
                "if": {"properties": {"event": {"const": kind.name}}},
                "then": {"required": list(kind.required)},
            }
            for kind in KINDS.values()
            if kind.required
        ],
        "$defs": definitions,
    }
