"""Readers of the files that trainers save. They need no torch, and run no code from a file."""
