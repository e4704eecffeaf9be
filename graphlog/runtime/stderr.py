"""What graphlog tells the user on stderr.

It does not use `warnings`, which a job may turn into exceptions.
"""

from __future__ import annotations

import difflib
import re
import sys
from collections.abc import Iterable

from graphlog.runtime import signals

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_warned: set[str] = set()


def printable(text: str) -> str:
    """Spells out control characters, so that a user's text cannot drive the terminal or fake a
    line.
    """
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def write_stderr(text: str) -> None:
    """Bypasses Python's buffer, because bytes that a closed pipe leaves there would change the
    job's exit status.
    """
    stream = sys.stderr
    if stream is not sys.__stderr__ or stream is None:
        stream.write(text)
        return
    signals.write_without_sigpipe(stream.fileno(), text.encode(stream.encoding, "backslashreplace"))


def say(message: str) -> None:
    with signals.suppress(Exception):
        write_stderr(f"graphlog: {printable(message)}\n")


def warn(message: str, *, key: str | None = None) -> None:
    """Warns once per process for each `key`, which defaults to the message."""
    key = key or message
    if key not in _warned:
        _warned.add(key)
        say(f"warning: {message}")


def describe(error: BaseException) -> str:
    """An exception as one short line."""
    text = ""
    with signals.suppress(Exception):
        text = " ".join(str(error).split("\n\n")[0].split())
    return f"{type(error).__name__}: {text[:500]}" if text else type(error).__name__


def did_you_mean(name: str, known: Iterable[str], *, cutoff: float = 0.5) -> str:
    """The nearest known names as a sentence with a leading space, or "" when none is near."""
    nearest = difflib.get_close_matches(name[:200], sorted(known), n=1, cutoff=cutoff)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
