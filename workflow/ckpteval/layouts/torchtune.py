"""torchtune: RUN/epoch_0/, a transformers folder whose small files are copied in last."""

import re
from collections.abc import Collection

from ckpteval.layouts.base import Candidate, Contents, Incomplete
from ckpteval.layouts.huggingface import HuggingFace

_SHARD = re.compile(r"model-\d{5}-of-\d{5}\.safetensors")
# `save_pretrained` numbers no lone shard.
_OWN_FILES = {
    "model-00001-of-00001.safetensors",
    "adapter_model.pt",
    "original_repo_id.json",
    "repo_id.json",
}
_OF_OTHER_TRAINERS = {"trainer_state.json", "training_args.bin"}


class Torchtune(HuggingFace):
    ignored_paths = (r"recipe_state/recipe_state\.pt",)

    def recognise_folder(self, name: str, file_names: Collection[str]) -> bool:
        if not re.fullmatch(r"epoch_\d+", name) or not _OF_OTHER_TRAINERS.isdisjoint(file_names):
            return False
        has_shards = any(map(_SHARD.fullmatch, file_names))
        # `save_pretrained` writes its config first.
        return has_shards and (
            not _OWN_FILES.isdisjoint(file_names) or "config.json" not in file_names
        )

    def inspect(self, candidate: Candidate, earlier: Candidate | None) -> Contents:
        contents = super().inspect(candidate, earlier)
        due = earlier.files.keys() - candidate.files.keys() if earlier else set()
        is_own = not _OWN_FILES.isdisjoint(candidate.files)
        if "config.json" in due or (is_own and "config.json" not in candidate.files):
            raise Incomplete("torchtune has not copied in config.json yet")
        proved = contents.proved and "config.json" in candidate.files and not due
        return contents.model_copy(update={"proved": proved, "is_merged": is_own})
