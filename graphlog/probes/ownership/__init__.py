"""Finds the forward code that really made each backward node."""
