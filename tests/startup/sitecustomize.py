"""Runs in each Python that the tests start.

Importing torch takes a third less time with fewer garbage collections.
"""

import gc

gc.set_threshold(100_000)
