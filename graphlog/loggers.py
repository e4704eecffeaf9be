"""Loggers for users' own artifacts. structlog is imported only once an artifact is on and used."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from graphlog import autoload, registry
from graphlog.recording import dispatcher, user_events
from graphlog.runtime.stderr import did_you_mean, warn

_Method = TypeVar("_Method", bound=Callable[..., object])
_enabled = dispatcher.enabled


def _warn_of_a_traced_call() -> None:
    if _enabled:
        warn("a graphlog logger is called in code that Dynamo traces; such calls are not recorded")


def _traced_call(self: object, *args: object, **fields: object) -> None:
    _warn_of_a_traced_call()


def _opaque_to_dynamo(method: _Method) -> _Method:
    """Dynamo traces `_traced_call` in the method's place, so a graph and its guards are the same on
    and off.
    """
    method._torchdynamo_inline = _traced_call  # type: ignore[attr-defined]
    return method


def _method(level: str) -> Callable[..., None]:
    @_opaque_to_dynamo
    def log(self: ArtifactLogger, event: object = "", /, *args: object, **fields: object) -> None:
        if self._artifact in _enabled:
            user_events.deliver(self._config, self._context, level, (event, *args), fields)

    return log


# This is what torch.compiler.assume_constant_result sets. Calling that would import torch.
_warn_of_a_traced_call._dynamo_marked_constant = True  # type: ignore[attr-defined]


class ArtifactLogger:
    """A lazy structlog logger: it has the interface of a bound logger, and makes a real one for
    each event.
    """

    __slots__ = ("_artifact", "_config", "_context")

    def __init__(self, config: user_events.LoggerConfig, context: dict[str, Any]) -> None:
        self._config, self._artifact, self._context = config, config.artifact, context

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
        return ArtifactLogger(self._config, fields)

    def unbind(self, *keys: str) -> ArtifactLogger:
        if missing := [key for key in keys if key not in self._context]:
            raise KeyError(missing[0])
        return self.try_unbind(*keys)

    def try_unbind(self, *keys: str) -> ArtifactLogger:
        return self.new(**{key: value for key, value in self._context.items() if key not in keys})


def register_artifact(name: str, description: str, off_by_default: bool = False) -> None:
    """Declares an artifact of your own, which `GRAPHLOG=name` then turns on.

    Unless it is off by default, `GRAPHLOG=1` turns it on too. Names ignore letter case, and
    declaring one again replaces its description.
    """
    registry.add(name, description, off_by_default)
    dispatcher.refresh()


def get_artifact_logger(
    name: str, artifact: str, *, processors: Iterable[Callable[..., Any]] = ()
) -> ArtifactLogger:
    """A structlog logger whose events are recorded while `artifact` is on.

    `name` is usually `__name__`.

    `processors` are structlog processors, which see each of its events before it is recorded.
    """
    artifact = artifact.lower()
    if artifact not in registry.artifacts:
        hint = did_you_mean(artifact, registry.artifacts)
        raise ValueError(
            f"artifact {artifact!r} is not registered; call graphlog.register_artifact first.{hint}"
        )
    autoload.start_if_asked()
    return ArtifactLogger(user_events.LoggerConfig(name, artifact, tuple(processors)), {})
