"""Loggers for users' own artifacts. structlog is imported only once an artifact is on and used."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from graphlog import autoload, hub, registry, signals
from graphlog.notices import describe, did_you_mean, warn

_Method = TypeVar("_Method", bound=Callable[..., object])
_enabled = hub.enabled


def _warn_of_a_traced_call() -> None:
    if _enabled:
        warn("a graphlog logger is called in code that Dynamo traces; such calls are not recorded")


def _traced_call(self: object, *args: object, **fields: object) -> None:
    _warn_of_a_traced_call()


def _opaque_to_dynamo(method: _Method) -> _Method:
    """Dynamo traces `_traced_call` in the method's place, so a graph and its guards are the same on and off."""
    method._torchdynamo_inline = _traced_call  # type: ignore[attr-defined]
    return method


def _method(level: str) -> Callable[..., None]:
    @_opaque_to_dynamo
    def log(self: ArtifactLogger, event: object = "", /, *args: object, **fields: object) -> None:
        if self._artifact in _enabled:
            _deliver(self, level, event, args, fields)

    return log


@cache
def _structlog_pipeline() -> Callable[..., Any]:
    from graphlog.imports import random_state_kept

    with random_state_kept():
        from graphlog.user_events import structlog_logger
    return structlog_logger


def _deliver(logger: ArtifactLogger, level: str, event: object, args: tuple[object, ...], fields: Any) -> None:
    try:
        bound = _structlog_pipeline()(logger._name, logger._artifact, logger._context)
        getattr(bound, level)(fields.pop("event", event), *args, **fields)
    except Exception as error:
        signals.pass_on(error)
        hub.report_fault(f"logger {logger._name}", f"an event of {logger._name} was dropped: {describe(error)}")


# What torch.compiler.assume_constant_result and torch.compiler.disable set, without importing torch.
_warn_of_a_traced_call._dynamo_marked_constant = True  # type: ignore[attr-defined]
_deliver._torchdynamo_disable = True  # type: ignore[attr-defined]


class ArtifactLogger:
    """A lazy structlog logger: it has the interface of a bound logger, and makes a real one for each event."""

    __slots__ = ("_artifact", "_context", "_name")

    def __init__(self, name: str, artifact: str, context: dict[str, Any]) -> None:
        self._name, self._artifact, self._context = name, artifact, context

    debug = _method("debug")
    info = msg = _method("info")
    warning = warn = _method("warning")
    error = _method("error")
    exception = _method("exception")
    critical = fatal = _method("critical")

    def log(self, level: int, event: object, /, *args: object, **fields: object) -> None:
        methods = (self.debug, self.debug, self.info, self.warning, self.error, self.critical)
        methods[min(max(level // 10, 0), 5)](event, *args, **fields)

    @_opaque_to_dynamo
    def is_enabled_for(self, level: int = 0) -> bool:
        """Whether the artifact is on. An artifact has no threshold: every level is recorded."""
        return self._artifact in _enabled

    def bind(self, **fields: Any) -> ArtifactLogger:
        return self.new(**{**self._context, **fields})

    def new(self, **fields: Any) -> ArtifactLogger:
        return ArtifactLogger(self._name, self._artifact, fields)

    def unbind(self, *keys: str) -> ArtifactLogger:
        if missing := [key for key in keys if key not in self._context]:
            raise KeyError(missing[0])
        return self.try_unbind(*keys)

    def try_unbind(self, *keys: str) -> ArtifactLogger:
        return self.new(**{key: value for key, value in self._context.items() if key not in keys})


def get_artifact_logger(name: str, artifact: str) -> ArtifactLogger:
    """A structlog logger whose events are recorded while `artifact` is on. `name` is usually `__name__`."""
    artifact = artifact.lower()
    if artifact not in registry.artifacts:
        hint = did_you_mean(artifact, registry.artifacts)
        raise ValueError(f"artifact {artifact!r} is not registered; call graphlog.register_artifact first.{hint}")
    autoload.start_if_asked()
    return ArtifactLogger(name, artifact, {})
