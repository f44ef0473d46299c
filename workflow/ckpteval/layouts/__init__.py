"""The ways in which trainers lay out their checkpoints."""

from ckpteval.layouts.accelerate import Accelerate
from ckpteval.layouts.base import Layout
from ckpteval.layouts.deepspeed import DeepSpeed
from ckpteval.layouts.distributed import Distributed
from ckpteval.layouts.huggingface import HuggingFace
from ckpteval.layouts.mistral import MistralFinetune
from ckpteval.layouts.own import OwnLayout
from ckpteval.layouts.single_file import SingleFile
from ckpteval.layouts.valle import VallE

LAYOUTS: dict[str, Layout] = {
    "ckpteval": OwnLayout(),
    "mistral_finetune": MistralFinetune(),
    "accelerate": Accelerate(),
    "huggingface": HuggingFace(),
    "deepspeed": DeepSpeed(),
    "distributed": Distributed(),
    "vall_e": VallE(),
    "single_file": SingleFile(),
}
"""Tried in this order."""
