"""Judges a run: the rules, their findings, and how much of the run was seen."""
