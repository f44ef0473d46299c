"""Model types: each turns a checkpoint's files into something that an engine can run."""

from ckpteval.worker.models.adapter import AdapterLoader
from ckpteval.worker.models.base import Loader
from ckpteval.worker.models.factory import FactoryLoader
from ckpteval.worker.models.graphcore_clip import GraphcoreClipLoader
from ckpteval.worker.models.grok import GrokLoader
from ckpteval.worker.models.huggingface import HuggingFaceLoader
from ckpteval.worker.models.litgpt import LitGPTLoader
from ckpteval.worker.models.megatron import MegatronLoader
from ckpteval.worker.models.mistral import MistralLoader
from ckpteval.worker.models.olmo_core import OlmoCoreLoader
from ckpteval.worker.models.torchtitan import TorchtitanLoader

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
