"""Profiles a few steps of an unmodified program, for `graphlog run --profile`."""
