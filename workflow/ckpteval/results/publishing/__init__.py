"""Sending the results that each tracker lacks, and remembering what was sent."""
