"""conftest.py puts this on PYTHONPATH, for every Python process that a test starts.

At Python's default threshold, garbage collection takes a third of the time to import Snakemake.
"""

import gc

gc.set_threshold(100_000)
