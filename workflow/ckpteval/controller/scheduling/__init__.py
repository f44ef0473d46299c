"""Turning pending checkpoints into jobs, and following those."""
