"""The ways in which trainers lay out their checkpoints."""

from ckpteval.controller.layouts.base import Layout
from ckpteval.controller.layouts.huggingface import HuggingFace

LAYOUTS: dict[str, Layout] = {"huggingface": HuggingFace()}
"""Tried in this order."""
