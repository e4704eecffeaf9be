"""Reads log files, and rebuilds the run that they describe."""
