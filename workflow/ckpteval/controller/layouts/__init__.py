"""The ways in which trainers lay out their checkpoints."""

from ckpteval.controller.layouts.base import Layout
from ckpteval.controller.layouts.huggingface import HuggingFace
from ckpteval.controller.layouts.torch_file import TorchFile

LAYOUTS: dict[str, Layout] = {"huggingface": HuggingFace(), "torch_file": TorchFile()}
"""Tried in this order."""
