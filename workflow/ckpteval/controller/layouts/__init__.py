"""The ways in which trainers lay out their checkpoints."""

from ckpteval.controller.layouts.accelerate import Accelerate
from ckpteval.controller.layouts.base import Layout
from ckpteval.controller.layouts.deepspeed import DeepSpeed
from ckpteval.controller.layouts.distributed import Distributed
from ckpteval.controller.layouts.huggingface import HuggingFace
from ckpteval.controller.layouts.mistral import MistralFinetune
from ckpteval.controller.layouts.own import OwnLayout
from ckpteval.controller.layouts.single_file import SingleFile
from ckpteval.controller.layouts.valle import VallE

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
