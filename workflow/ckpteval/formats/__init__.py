"""Readers of what trainers save. They need no torch, and run nothing that a file names."""
