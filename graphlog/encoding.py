"""Fields as JSON text, so that what many lines share is encoded once.

A *part* is any number of an object's members, each led by a comma: `,"file":"a.py","line":3`. Parts are joined as
they are, so two parts of one line must not name the same field.
"""

from __future__ import annotations

from collections.abc import Mapping
from json.encoder import encode_basestring
from typing import Any, cast

import msgspec

from graphlog.events import FORMAT_VERSION, Event
from graphlog.values import clean

Part = str
# An event on its way to a recording: its name, its node's module ("" for none, None if it is about no node), and
# its other fields.
Draft = tuple[str, str | None, Part]

LINE_START = f'{{"v":{FORMAT_VERSION},"ts":'
quoted = encode_basestring
_encode = msgspec.json.Encoder().encode
_decoder = msgspec.json.Decoder()


def part_of(fields: Mapping[str, Any]) -> Part:
    try:
        text = _encode(fields).decode()
    except UnicodeEncodeError:  # a lone surrogate in a name that did not pass through the cleaner
        text = _encode({name: clean(value) for name, value in fields.items()}).decode()
    return f",{text[1:-1]}" if fields else ""


def fields_in(part: Part) -> Event:
    return cast(Event, _decoder.decode(f"{{{part[1:]}}}".encode("utf-8", "replace")))


def draft_of(event: Event) -> Draft:
    fields = event.copy()
    return fields.pop("event"), event.get("module", "") if "node" in event else None, part_of(fields)


def events_in(lines: bytes) -> list[Event]:
    return _decoder.decode_lines(lines)
