"""Renders what the analysis returns. A reporter decides nothing."""
