"""Finds checkpoints, plans jobs and writes tables. It never imports torch or loads weights."""
