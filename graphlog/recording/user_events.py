"""Takes a call of a user's logger to the structlog pipeline, which is imported at the first such
call.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from graphlog.recording import dispatcher
from graphlog.runtime import signals
from graphlog.runtime.stderr import describe


@cache
def _pipeline() -> Callable[..., Any]:
    from graphlog.runtime.import_hook import random_state_kept

    with random_state_kept():
        from graphlog.recording.structlog_pipeline import structlog_logger
    return structlog_logger


class LoggerConfig(NamedTuple):
    name: str
    artifact: str
    processors: Sequence[Callable[..., Any]]


def deliver(
    config: LoggerConfig,
    context: Mapping[str, Any],
    level: str,
    args: tuple[object, ...],
    fields: dict[str, Any],
) -> None:
    """`args` are the event and the arguments for its format string.

    A fault drops the event, and is reported.
    """
    name = config.name
    try:
        logger = _pipeline()(name, config.artifact, context, config.processors)
        getattr(logger, level)(fields.pop("event", args[0]), *args[1:], **fields)
    except Exception as error:
        signals.reraise_if_interrupt(error)
        dispatcher.report_fault(
            f"logger {name}", f"an event of {name} was dropped: {describe(error)}"
        )


# This is what torch.compiler.disable sets. Calling that would import torch.
deliver._torchdynamo_disable = True  # type: ignore[attr-defined]
