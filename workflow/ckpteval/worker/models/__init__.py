"""Model types: each turns a checkpoint's files into something that an engine can run."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ckpteval.core.errors import UserError, some_of
from ckpteval.core.records import Location, PlannedCheckpoint
from ckpteval.worker.models.adapter import AdapterLoader
from ckpteval.worker.models.base import Loader
from ckpteval.worker.models.converted import converted
from ckpteval.worker.models.factory import FactoryLoader
from ckpteval.worker.models.graphcore_clip import GraphcoreClipLoader
from ckpteval.worker.models.grok import GrokLoader
from ckpteval.worker.models.huggingface import HuggingFaceLoader
from ckpteval.worker.models.litgpt import LitGPTLoader
from ckpteval.worker.models.megatron import MegatronLoader
from ckpteval.worker.models.mistral import MistralLoader
from ckpteval.worker.models.olmo_core import OlmoCoreLoader
from ckpteval.worker.models.torchtitan import TorchtitanLoader
from ckpteval.worker.runtime import Runtime

MODEL_TYPES: dict[str, type[Loader]] = {
    "hf": HuggingFaceLoader,
    "peft": AdapterLoader,
    "mistral": MistralLoader,
    "megatron": MegatronLoader,
    "torchtitan": TorchtitanLoader,
    "olmo_core": OlmoCoreLoader,
    "litgpt": LitGPTLoader,
    "grok": GrokLoader,
    "graphcore_clip": GraphcoreClipLoader,
    "python": FactoryLoader,
}


def loader_for(
    planned: PlannedCheckpoint,
    locations: Sequence[Location],
    runtime: Runtime,
    run_args: Callable[[PlannedCheckpoint], dict[str, Any]],
) -> Loader:
    """`locations` has one for each of `planned.read_from`."""
    loaders = []
    for each, files in zip(planned.read_from, locations, strict=True):
        if each.model.convert:
            each, files = converted(each, files, runtime)
        loaders.append(MODEL_TYPES[each.model_type](each, files, runtime, partial(run_args, each)))
    if len(types := {each.model_type for each in planned.read_from}) > 1:
        raise UserError(f"models of several types cannot be averaged: {some_of(sorted(types))}")
    return replace(loaders[-1], members=loaders) if planned.members else loaders[0]
