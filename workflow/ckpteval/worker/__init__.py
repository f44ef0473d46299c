"""The code that runs in a job: one process that evaluates several checkpoints in turn."""
