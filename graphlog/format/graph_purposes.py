"""What the `purpose` of a graph says about whose graph it is."""

from __future__ import annotations

# PyTorch traces these graphs for its own use. They hold none of the user's code.
TORCH_INTERNAL = frozenset({"pattern", "internal", "other"})


def is_pattern(purpose: str | None) -> bool:
    """Whether the graph is one of the patterns that Inductor traces, under the same hooks, for its
    pattern matcher.
    """
    return purpose == "pattern"
