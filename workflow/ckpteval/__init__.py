"""Evaluate every checkpoint that training saves, once, and turn the results into tables."""

__version__ = "0.1.0"
