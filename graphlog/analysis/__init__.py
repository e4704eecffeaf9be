"""Reads logs, rebuilds graphs and judges them. Nothing here imports torch."""
