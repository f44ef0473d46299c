"""The table of checkpoint layouts, and the questions that other code asks of all of them."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from ckpteval.layouts.accelerate import Accelerate
from ckpteval.layouts.base import Layout
from ckpteval.layouts.deepspeed import DeepSpeed
from ckpteval.layouts.distributed import Distributed
from ckpteval.layouts.huggingface import HuggingFace
from ckpteval.layouts.litgpt import LitGPT
from ckpteval.layouts.megatron import Megatron
from ckpteval.layouts.mistral import MistralFinetune
from ckpteval.layouts.naming import WEIGHT_SUFFIXES
from ckpteval.layouts.nanochat import Nanochat
from ckpteval.layouts.olmo_core import OlmoCore
from ckpteval.layouts.own import OwnLayout
from ckpteval.layouts.single_file import SingleFile
from ckpteval.layouts.torchtitan import Torchtitan
from ckpteval.layouts.torchtune import Torchtune
from ckpteval.layouts.unknown import UNKNOWN, Unknown
from ckpteval.layouts.valle import VallE
from ckpteval.layouts.verl import Verl

LAYOUTS: dict[str, Layout] = {
    "ckpteval": OwnLayout(),
    "mistral_finetune": MistralFinetune(),
    "accelerate": Accelerate(),
    "torchtune": Torchtune(),
    "huggingface": HuggingFace(),
    "deepspeed": DeepSpeed(),
    "megatron": Megatron(),
    "torchtitan": Torchtitan(),
    "olmo_core": OlmoCore(),
    "verl": Verl(),
    "distributed": Distributed(),
    "vall_e": VallE(),
    "litgpt": LitGPT(),
    "nanochat": Nanochat(),
    "single_file": SingleFile(),
    UNKNOWN: Unknown(),
}
"""The first layout that recognises a path gets it. Histories store these names."""

_ALL = LAYOUTS.values()
WEIGHT_FILE_ENDINGS = (*WEIGHT_SUFFIXES, *(end for each in _ALL for end in each.weight_suffixes))
HIDDEN_FILES = {name for each in _ALL for name in each.hidden_files}
MODEL_FOLDERS = {name for each in _ALL for name in each.model_folders}
_IGNORED = "|".join(pattern for each in _ALL for pattern in each.ignored_paths)
IGNORED_PATH = re.compile(rf"(?:^|/)(?:{_IGNORED})$")
RANK_FOLDER = re.compile("|".join(pattern for each in _ALL for pattern in each.rank_folders))
SHARD_FOLDER = re.compile("|".join(pattern for each in _ALL for pattern in each.shard_folders))
SHARD_FILE = re.compile("|".join(pattern for each in _ALL for pattern in each.shard_files))
RESUME_FILE = re.compile("|".join(pattern for each in _ALL for pattern in each.resume_files))


def layout_of_folder(name: str, files: Collection[str]) -> str | None:
    return next((key for key, each in LAYOUTS.items() if each.recognise_folder(name, files)), None)


def layout_of_file(name: str) -> str | None:
    return next((key for key, each in LAYOUTS.items() if each.recognise_file(name)), None)


def is_part_of_folder(name: str, files: Collection[str]) -> bool:
    return bool(SHARD_FILE.fullmatch(name)) or any(each.owns(name, files) for each in _ALL)


def locate_tensors(paths: Sequence[str]) -> dict[str, Any] | None:
    answers = (each.locate_tensors(paths) for each in _ALL)
    return next((answer for answer in answers if answer is not None), None)
