"""What the sender needs of a destination: one attempt to deliver one batch of spans."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

from graphlog_exporters.otel.encoding import EncodedSpan


@dataclass(frozen=True)
class SendResult:
    problem: str = ""  # empty when every span was accepted
    rejected: int | None = None  # how many spans the problem concerns; None for all of them
    retry: bool = False
    retry_after: float = 0.0  # the delay in seconds that the server asked for
    unreachable: bool = False
    warning: str = ""  # what a server said although it accepted every span


class Transport(ABC):
    """Its methods are called on the sender's thread and may block.

    `open` and `close` fail with `GraphlogError`.
    """

    destination: str  # for messages
    batch_bytes = 2**20

    def open(self) -> None:  # noqa: B027
        """Is called before the first batch."""

    @abstractmethod
    def send(self, spans: Sequence[EncodedSpan]) -> SendResult:
        """The spans all have the same resource."""

    def close(self) -> None:  # noqa: B027
        """Is called after the last batch."""
