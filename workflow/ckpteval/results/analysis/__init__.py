"""Answers from stored results: which checkpoint is best, and whether a difference is real."""
