"""Keeps our faults away from the job, and our code away from Dynamo."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from graphlog.format.events import Event
from graphlog.format.sanitize import sanitize_text
from graphlog.recording import dispatcher, user_events
from graphlog.runtime import signals
from graphlog.runtime.stderr import describe
from graphlog.settings import is_debugging

Hook = Callable[..., Any]
_eval_frame = torch._C._dynamo.eval_frame


def hide_from_dynamo(function: Hook, *, callees_too: bool = True) -> None:
    """Our code can run in the eager parts of a compiled region.

    If Dynamo compiled it, compile ids would shift.
    """
    actions = _eval_frame._FrameAction
    strategy = _eval_frame._FrameExecStrategy(
        actions.SKIP, actions.SKIP if callees_too else actions.DEFAULT
    )
    if code := getattr(function, "__code__", None):
        _eval_frame.set_code_exec_strategy(code, strategy)


def call_guarded(where: str, hook: Hook, *args: Any) -> Any:
    """Returns what the hook returns, or None after a fault."""
    try:
        return hook(*args)
    except BaseException as error:
        return handle_fault(where, error)


def handle_fault(where: str, error: BaseException) -> None:
    """Reports `error`.

    It is raised again only if it is meant for the job, or under GRAPHLOG_DEBUG=1.
    """
    is_for_the_job = not isinstance(error, Exception) or signals.is_interrupt(error)
    what = "was interrupted, so events may be" if is_for_the_job else "failed, so events are"
    with signals.suppress(Exception):
        dispatcher.report_fault(where, f"the probe on {where} {what} missing: {describe(error)}")
    if is_for_the_job or is_debugging():
        raise error


def error_fields(error: BaseException | None) -> Event:
    """For the event that ends a step of PyTorch's, which `error` may have ended."""
    return {"error": sanitize_text(describe(error))} if error else {}


hide_from_dynamo(call_guarded)
hide_from_dynamo(handle_fault)
hide_from_dynamo(user_events.deliver)
