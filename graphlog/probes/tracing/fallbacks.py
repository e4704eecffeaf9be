"""Tells whether Dynamo gave up on a frame, which then runs eagerly, and for what reason.

Dynamo swallows the error in `ConvertFrame.__call__`. That function cannot be wrapped, because
Dynamo looks through it on the stack for `disable(recursive=False)`. So the same conditions are
tested here.
"""

from __future__ import annotations

import re
import sys
from typing import Any

from graphlog.format.sanitize import sanitize_text

# Before Python 3.12 these have frames of their own. One that traced nothing is a part of the
# function around it.
COMPREHENSIONS = ("<listcomp>", "<dictcomp>", "<setcomp>")
_ALWAYS_SWALLOWED = {"Unsupported", "UserError"}
_NEVER_SWALLOWED = {"ResumePrologueTracingError", "UncapturedHigherOrderOpError", "PrecompileError"}
_SKIP_FRAME = "SkipFrame"
_NO_TENSOR_WORK = re.compile("No ops traced|no content in function call")
_END_OF_REASON = re.compile(r"\n\s*(?:\n|Hint:|File \"|torch\.compile intentionally)")
_MAX_REASON = 300


def _class_names(error: BaseException) -> set[str]:
    return {kind.__name__ for kind in type(error).__mro__}


def is_skipped_work(error: BaseException) -> bool:
    """Whether `error` makes Dynamo skip a frame that has something to compile."""
    return _SKIP_FRAME in _class_names(error) and not _NO_TENSOR_WORK.search(str(error))


def is_break_in_own_frame(error: BaseException, translator: Any) -> bool:
    """Whether `error` is a graph break that this compile steps over.

    An inlined function gets a compile of its own.
    """
    is_own = translator.parent is None or sys.modules["torch._dynamo.config"].nested_graph_breaks
    return bool(is_own and _class_names(error) & _ALWAYS_SWALLOWED)


def is_swallowed(error: BaseException, fullgraph: bool, convert_frame_box: Any) -> bool:
    """Whether Dynamo will run the frame eagerly, instead of raising `error` to the user."""
    names = _class_names(error)
    if (
        fullgraph
        or getattr(convert_frame_box, "error_on_graph_break", False)
        or names & _NEVER_SWALLOWED
    ):
        return False
    suppresses_errors = (
        isinstance(error, Exception) and sys.modules["torch._dynamo.config"].suppress_errors
    )
    return bool(names & _ALWAYS_SWALLOWED or suppresses_errors)


def reason_of(error: BaseException) -> str:
    """Dynamo's title and explanation on one line, without its hints and stack traces."""
    if _SKIP_FRAME in _class_names(error) and error.__cause__:
        error = error.__cause__  # the graph break from which Dynamo could not resume
    text = str(error).rpartition("\nReason: ")[2].strip()
    text = re.sub(r"\.?\n\s*Explanation:", ":", _END_OF_REASON.split(text)[0])
    return sanitize_text(" ".join(text.split()) or type(error).__name__, _MAX_REASON)
