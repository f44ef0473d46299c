"""conftest.py puts this on PYTHONPATH, for every Python process that a test starts."""

import gc

import fork_client

# At Python's default threshold, garbage collection takes a third of the time to import Snakemake.
gc.set_threshold(100_000)
fork_client.hand_over()
fork_client.run_worker_hook()
