"""The way of an event from a probe or a logger to the exporters."""
