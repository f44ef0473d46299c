"""torchtitan: DUMP/checkpoint/step-100/, with distributed shards and nothing else."""

import re
from collections.abc import Collection

from ckpteval.layouts.base import Candidate, Contents, Layout
from ckpteval.layouts.distributed import META, RESTART, has_shards, inspect_shards

_EMBEDDINGS = {"tok_embeddings.weight", "model.tok_embeddings.weight"}


class Torchtitan(Layout):
    def recognise_folder(self, name: str, file_names: Collection[str]) -> bool:
        is_named = bool(re.fullmatch(r"step-\d+", name))
        return is_named and has_shards(file_names) and META not in file_names

    def inspect(self, candidate: Candidate, earlier: Candidate | None) -> Contents:
        """The tokens seen stay unknown: `train_state.ntokens_seen` counts only one rank's."""
        contents, index = inspect_shards(candidate, earlier, restart=RESTART)
        if _EMBEDDINGS.isdisjoint(index.values):
            return contents.model_copy(update={"generic_layout": "distributed"})
        return contents.model_copy(update={"model_type": "torchtitan", "tokens": None})
