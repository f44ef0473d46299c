"""Answers tasks' requests with a language model.

`plain` is the specification: ordinary forward passes. The other modules compute the same numbers
with less work, and `language` uses them only where they have matched it.
"""
