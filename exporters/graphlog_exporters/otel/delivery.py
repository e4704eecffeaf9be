"""Delivers the same spans to several destinations.

Each has its own queue, so a stuck one holds up no other.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from graphlog_exporters.otel.encoding import EncodedSpan
from graphlog_exporters.otel.sender import DeliveryReport, Sender
from graphlog_exporters.otel.transport import Transport


class Delivery:
    """`blocking` and `on_loss` are as for `Sender`."""

    def __init__(
        self,
        transports: Sequence[Transport],
        *,
        blocking: bool = False,
        on_loss: Callable[[str, str], None] | None = None,
    ) -> None:
        self._senders = [
            Sender(transport, blocking=blocking, on_loss=on_loss) for transport in transports
        ]

    def put(self, span: EncodedSpan) -> None:
        for sender in self._senders:
            sender.put(span)

    def close(self, deadline: float) -> list[DeliveryReport]:
        """All the senders finish side by side, until `deadline`, a `time.monotonic()` value."""
        for sender in self._senders:
            sender.start_closing(deadline)
        return [sender.wait_until_closed() for sender in self._senders]
