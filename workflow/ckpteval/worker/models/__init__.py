"""Model types: each turns a checkpoint's files into something that an engine can run."""

from collections.abc import Callable

from ckpteval.core.records import Location, Member
from ckpteval.worker.models.base import Loader
from ckpteval.worker.models.huggingface import HuggingFaceLoader
from ckpteval.worker.runtime import Runtime

MODEL_TYPES: dict[str, Callable[[Member, Location, Runtime], Loader]] = {"hf": HuggingFaceLoader}


def loader_for(member: Member, location: Location, runtime: Runtime) -> Loader:
    return MODEL_TYPES[member.model_type](member, location, runtime)
