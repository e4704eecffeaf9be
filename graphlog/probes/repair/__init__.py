"""Repair, the only part of graphlog that changes a graph."""
